// The error rates that reviewers' labels give, and a blind random sample to label.

import { call, get } from "./api.js";
import { byId, count, counted, fill, given, html, notice, offer, percent, quiet } from "./dom.js";
import { redraw, reporting, save, table } from "./dom.js";
import { picture } from "./heat.js";
import { served } from "./model.js";
import { forFeedback, scored } from "./score.js";
import { entriesOf, readRegion, readTiles, slideJobs, slideLink, slideName } from "./slides.js";
import { slideUrl, tileForFeedback } from "./slides.js";
import { labelButtons, verdict } from "./verdicts.js";

const SAMPLE = 24;
const PATCHES = ""; // As a source, where any other is a site's name.

let slides = [];

export async function refreshReview() {
  const [{ sites }, jobs] = await Promise.all([get("v1/feedback"), slideJobs()]);
  redraw(byId("rates"), [sites, served.revision], () => rates(sites));
  byId("save-labels").hidden = !sites.length;

  const hasPixels = ({ pixels_kept_until: until }) => !until || new Date(until) > Date.now();
  slides = (await entriesOf(jobs.filter(hasPixels))).filter(
    (slide) => slide.revision === served.revision && slide.slide_score !== null,
  );
  const sources = [...Map.groupBy(slides, (slide) => slide.site)].map(([site, { length }]) => [
    site,
    `${site}: ${counted(length, "slide")}`,
  ]);
  if (tissuePatches().length) sources.push([PATCHES, "The patches under Score"]);
  offer(byId("sample-source"), sources.length ? sources : [[PATCHES, "No slides or patches yet"]]);
  byId("draw-sample").disabled = !sources.length;
}

function rates(sites) {
  if (!sites.length) return html("p", { class: "empty" }, "No labels yet.");
  const interval = (rate, kind) =>
    rate
      ? [
          html("span", { class: kind }, percent(rate.value)),
          quiet(`${percent(rate.low)} to ${percent(rate.high)}, of ${count(rate.count)}`),
        ]
      : "–";
  const rows = sites.map((site) => {
    const bias = site.sampling === "random" ? "" : "biased";
    return [
      given(site.site),
      site.revision === served.revision ? "current" : site.revision,
      site.sampling === "random" ? "at random" : "by reviewers",
      count(site.labels),
      percent(site.promised_rate),
      interval(site.false_positive_rate, site.promise_broken ? "over" : bias),
      interval(site.sensitivity, bias),
      interval(site.precision, ""),
    ];
  });
  const headings = ["Site", "Revision", "Chosen", "Labels", "Promised rate"];
  const selected = sites.find((site) => site.sampling === "selected");
  return [
    table("Rates", [...headings, "False-positive rate", "Sensitivity", "Precision"], rows),
    quiet("Under each rate are its 95% interval and the number of patches that it rests on."),
    sites
      .filter((site) => site.sampling === "random" && site.revision === served.revision)
      .map(({ site, message, promise_broken: isBroken }) =>
        notice(isBroken ? "bad" : "", html("strong", {}, given(site), ". "), message),
      ),
    selected && notice("warn", html("strong", {}, "* Biased. "), selected.message),
  ];
}

const tissuePatches = () => scored.filter((patch) => patch.status === "ok");

/** Draws up to `size` distinct whole numbers below `total`, each as likely as any other. */
function drawNumbers(total, size) {
  const numbers = new Set();
  while (numbers.size < Math.min(size, total)) numbers.add(Math.floor(Math.random() * total));
  return [...numbers];
}

function samplePatches() {
  const patches = tissuePatches();
  return drawNumbers(patches.length, SAMPLE).map((number) => ({
    subject: forFeedback(patches[number]),
    canvas: picture(patches[number].image, "The patch"),
    caption: null, // A file's name often gives its label away.
  }));
}

/** Every scored tile of the site's slides is as likely as any other. */
async function sampleTiles(site) {
  const own = slides.filter((slide) => slide.site === site);
  const total = own.reduce((sum, slide) => sum + slide.tiles, 0);
  const numbers = drawNumbers(total, SAMPLE);
  const sample = [];
  let start = 0;
  for (const entry of own) {
    const drawn = numbers.filter((number) => start <= number && number < start + entry.tiles);
    const slide = drawn.length && { ...(await get(slideUrl(entry))), job: entry.job };
    if (slide.has_pixels) {
      const tiles = (await readTiles(slide)).filter((tile) => tile.status === "ok");
      for (const number of drawn) {
        const tile = tiles[number - start];
        sample[numbers.indexOf(number)] = {
          subject: tileForFeedback(slide, tile),
          canvas: await inContext(slide, tile),
          caption: html("a", { href: slideLink(slide) }, given(slideName(slide))),
        };
      }
    }
    start += entry.tiles;
  }
  return sample.filter(Boolean);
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

async function drawSample() {
  const source = byId("sample-source").value;
  fill(byId("sample"));
  fill(byId("sample-status"), "Drawing…");
  const sample = source === PATCHES ? samplePatches() : await sampleTiles(source);
  const labelled = new Set();
  const showProgress = () =>
    fill(
      byId("sample-status"),
      `${labelled.size} of ${sample.length} labelled. Label them all: leaving out the hard ones biases the rates.`,
    );
  const cards = sample.map(({ subject, canvas, caption }) => {
    const revealed = html("div", { class: "spread" });
    const buttons = labelButtons({ ...subject, sampling: "random" }, () => {
      fill(revealed, html("span", {}, caption), verdict({ ...subject, status: "ok" }));
      labelled.add(subject);
      showProgress();
    });
    // An earlier label counts towards the sample only once it is given again, as random.
    for (const button of buttons.children) button.ariaPressed = false;
    return html(
      "li",
      { class: "card" },
      html("div", { class: "pictures" }, canvas),
      buttons,
      revealed,
    );
  });
  fill(byId("sample"), cards);
  showProgress();
}

byId("sample-form").addEventListener("submit", (event) => {
  event.preventDefault();
  reporting(drawSample);
});
byId("save-labels").addEventListener("click", () =>
  reporting(async () => save(await call("GET", "v1/feedback?format=csv"), "pcir-labels.csv")),
);
