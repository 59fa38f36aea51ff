// A blind random sample of tiles or patches to label, which is still there after leaving the page.

import { get } from "./api.js";
import { byId, confirmed, fill, html, quiet } from "./dom.js";
import { picture } from "./heat.js";
import { labelButtons, setLabel } from "./labels.js";
import { served } from "./model.js";
import { forFeedback } from "./score.js";
import { remembered } from "./session.js";
import { page, readRegion, readTiles, slideLink, slideUrl, tileForFeedback } from "./slides.js";
import { title } from "./slides.js";
import { verdict } from "./verdicts.js";

const SIZE = 24;
const CANDIDATES = 100; // Slides, of which some may have no pixels to show.

// Tiles are kept as places on the server. Patches have names and pixels, so only the tab has them.
const [keptTiles, keptPatches] = [remembered("sample"), remembered("sample", sessionStorage)];

let sample = null; // Each item is {id, tile} or {patch, jpeg}, and once labelled {label, labelId}.

export async function restoreSample() {
  if (sample === null) await show(keptPatches.get() ?? keptTiles.get() ?? []);
}

/** Takes tiles from random slides in turn, as the promised rate is an average over slides. */
export async function drawTiles(site) {
  if (!(await mayReplace())) return;
  const filters = { site, state: "all", revision: served.revision };
  const { slides } = await page({ ...filters, order: "random", limit: CANDIDATES });
  const pools = [];
  for (const row of slides.filter((slide) => slide.slide_score !== null)) {
    if (pools.length < SIZE && (await get(slideUrl(row))).has_pixels) {
      const tiles = (await readTiles(row)).filter((tile) => tile.status === "ok");
      pools.push(draw(tiles).map((tile, turn) => ({ id: row.id, tile, turn })));
    }
  }
  if (!pools.length) throw new Error("The model in service has scored no slide that can be shown.");
  const items = pools.flat().sort((a, b) => a.turn - b.turn);
  keptPatches.set(null);
  await show(draw(items.slice(0, SIZE)));
}

export async function drawPatches(patches) {
  if (!(await mayReplace())) return;
  const jpeg = (patch) => picture(patch.image).toDataURL("image/jpeg", 0.9).split(",")[1];
  await show(draw(patches).map((patch) => ({ patch: forFeedback(patch), jpeg: jpeg(patch) })));
}

const unlabelled = () => (sample ?? []).filter((item) => !item.labelId && !item.isGone).length;

const mayReplace = () =>
  !unlabelled() || confirmed("The present sample is not finished. Give it up?", "Give it up");

/** Draws up to SIZE items, each as likely as any other. */
function draw(items) {
  const places = new Set();
  while (places.size < Math.min(SIZE, items.length)) {
    places.add(Math.floor(Math.random() * items.length));
  }
  return [...places].map((place) => items[place]);
}

async function show(items) {
  sample = items;
  fill(byId("sample"));
  const slides = new Map();
  const cards = [];
  for (const item of items) {
    if (item.id && !slides.has(item.id)) {
      slides.set(item.id, await get(slideUrl(item)).catch(goneOrThrow));
    }
    cards.push(await card(item, slides.get(item.id)).catch(goneOrThrow));
  }
  if (sample !== items) return;
  fill(byId("sample"), cards);
  keep();
}

function goneOrThrow(error) {
  if (error.status === 404) return null;
  sample = null; // So that it is restored again.
  throw error;
}

async function card(item, slide) {
  item.isGone = !item.patch && !slide?.has_pixels;
  if (item.isGone) return null;
  const subject = item.patch ?? tileForFeedback(slide, item.tile);
  async function choose(label) {
    // Once the verdicts have been seen, a change of mind is no longer blind.
    const sampling = sample.some((each) => each.isRevealed) ? "selected" : "random";
    item.labelId = await setLabel({ ...subject, sampling }, label, item.labelId);
    item.label = label;
    keep();
  }
  const canvas = slide ? await inContext(slide, item.tile) : await decoded(item.jpeg);
  const link = slide && html("a", { href: slideLink(slide) }, title(slide));
  return html(
    "li",
    { class: "card" },
    html("div", { class: "pictures" }, canvas),
    labelButtons(() => item.label, choose),
    html("div", { class: "spread revealed" }, quiet(link), verdict({ ...subject, status: "ok" })),
  );
}

function keep() {
  const left = unlabelled();
  if (!left) for (const item of sample) item.isRevealed = true;
  if (sample.length) (sample[0].patch ? keptPatches : keptTiles).set(sample);
  byId("sample").classList.toggle("blind", !sample[0]?.isRevealed);
  fill(
    byId("sample-status"),
    sample.length > 0 && `${sample.length - left} of ${sample.length} labelled. `,
    left > 0 && "Label them all, as leaving out the hard ones biases the rates.",
  );
}

async function decoded(jpeg) {
  const bytes = Uint8Array.from(atob(jpeg), (character) => character.charCodeAt(0));
  return picture(await createImageBitmap(new Blob([bytes])), "The patch");
}

/** Draws a tile in a frame, with half a tile of its surroundings on each side. */
async function inContext(slide, tile) {
  const [width, height] = [2 * tile.width, 2 * tile.height];
  const wanted = { x: tile.x - (tile.width >> 1), y: tile.y - (tile.height >> 1) };
  const [x, y] = [Math.max(0, wanted.x), Math.max(0, wanted.y)];
  const box = {
    x,
    y,
    width: Math.min(wanted.x + width, slide.bounds.width) - x,
    height: Math.min(wanted.y + height, slide.bounds.height) - y,
  };
  const canvas = picture(null, "The tile, framed among its surroundings");
  canvas.width = canvas.height = 384;
  const context = canvas.getContext("2d");
  context.scale(canvas.width / width, canvas.height / height);
  context.translate(-wanted.x, -wanted.y);
  context.drawImage(await readRegion(slide, box, canvas.width), x, y, box.width, box.height);
  context.lineWidth = width / 150;
  context.strokeRect(tile.x, tile.y, tile.width, tile.height);
  return canvas;
}
