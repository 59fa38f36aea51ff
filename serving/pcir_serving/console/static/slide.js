// One slide for review: the viewer, and beside it the findings, each a click from its place.

import { get } from "./api.js";
import { button, byId, count, counted, facts, figure, fill, given, html } from "./dom.js";
import { moment, notice, percent, quiet, redraw, save, table, tone } from "./dom.js";
import { legend, picture } from "./heat.js";
import { nearestButton } from "./nearest.js";
import { Scene, ringsOf } from "./scene.js";
import { entriesOf, readRegion, readTiles, slideFile, slideLink, slideName } from "./slides.js";
import { regionFile, slideUrl, tileForFeedback } from "./slides.js";
import { driftAlarms, explainP, inDrift, labelButtons, labelOf } from "./verdicts.js";
import { loadLabels, numbers, uncalibrated, verdict } from "./verdicts.js";
import { goTo, repaint, showScene } from "./viewer.js";
import { listed } from "./worklist.js";

const [TOP_TILES, TOP_REGIONS] = [12, 50];
const FILES = {
  "regions.geojson": "Regions for QuPath",
  "tiles.geojson": "Tiles for QuPath",
  "tiles.csv": "Tiles as CSV",
};

let opened = null; // {link, slide, scene, closed}

export async function refreshSlide(job, index) {
  const place = { job: encodeURIComponent(job), index: Number(index) };
  if (opened?.link !== slideLink(place)) await open(place);
  const alarms = await driftAlarms();
  const slide = opened?.slide;
  if (!slide) return;
  redraw(byId("slide-warnings"), [opened.link, alarms], () => [
    slide.message &&
      notice(tone(slide.quality), html("strong", {}, `Quality: ${slide.quality}. `), slide.message),
    slide.calibrated === false && uncalibrated(slide.site),
    slide.folder && [
      inDrift(slide.site, alarms),
      slide.pixels_message && notice("", "Only the tissue's shape is shown. ", slide.pixels_message),
    ],
  ]);
}

function close() {
  opened?.closed.abort();
  opened?.scene?.pyramid?.close();
  opened = null;
  showScene(null);
  byId("slide-layout").hidden = true;
  fill(byId("slide-title"));
  fill(byId("slide-steps"));
  redraw(byId("slide-warnings"), null, () => null);
}

async function open(place) {
  close();
  const mine = (opened = { link: slideLink(place), closed: new AbortController() });
  try {
    const slide = { ...(await get(slideUrl(place))), ...place };
    const [entries, results] = await Promise.all([neighbours(slide), slide.folder && read(slide)]);
    if (opened !== mine) return;
    mine.slide = slide;
    fill(byId("slide-title"), given(slideName(slide))); // An "ok" here would read as a diagnosis.
    fill(byId("slide-steps"), steps(slide, entries));
    if (results) show(slide, ...results);
  } catch (error) {
    if (opened !== mine) return;
    if (![404, 409, 422].includes(error.status)) {
      opened = null; // So that it is tried again.
      throw error;
    }
    redraw(byId("slide-warnings"), error.message, (text) => notice("bad", text));
  }
}

const read = (slide) =>
  Promise.all([
    readTiles(slide),
    slideFile(slide, "overlay.png").then(createImageBitmap),
    slideFile(slide, "regions.geojson").then(
      async (file) => JSON.parse(await file.text()).features,
    ),
    loadLabels(slide.site, slide.revision),
  ]);

/** Gives the worklist as it was last shown or, after a link straight to a slide, its job's. */
const neighbours = async (slide) =>
  listed.some((entry) => slideLink(entry) === slideLink(slide))
    ? listed
    : entriesOf([await get(`v1/jobs/${slide.job}`)]);

function steps(slide, entries) {
  const at = entries.findIndex((entry) => slideLink(entry) === slideLink(slide));
  const step = (entry, text) =>
    entry && html("a", { class: "button", href: slideLink(entry) }, text);
  return [
    html("span", { class: "quiet" }, `${count(at + 1)} of ${count(entries.length)}`),
    step(entries[at - 1], "Previous"),
    step(entries[at + 1], "Next"),
  ];
}

function show(slide, tiles, heat, regions) {
  byId("slide-layout").hidden = false;
  showScene((opened.scene = new Scene(slide, tiles, heat, regions, select)));
  const swatch = (kind, text) => html("span", {}, html("span", { class: `swatch ${kind}` }), text);
  fill(
    byId("slide-legend"),
    legend(slide.heat_scale),
    swatch("clear", "Not flagged"),
    swatch("artefact", "Ink or blur"),
    swatch("outline", "Region"),
  );
  fill(byId("slide-facts"), summary(slide));
  const top = slide.top_tiles
    .slice(0, TOP_TILES)
    .map(({ x, y }) => tiles.find((tile) => tile.x === x && tile.y === y));
  const download = ([name, text]) =>
    button(text, async () => save(await slideFile(slide, name), `${slide.folder}-${name}`), {
      class: "link",
    });
  fill(
    byId("slide-findings"),
    regions.length > 0 && [
      html("h3", {}, `${counted(regions.length, "region")}, the longest first`),
      table(
        "Regions",
        ["Length", "Area", "Tiles", "Top score"],
        regions.slice(0, TOP_REGIONS).map(regionRow),
      ),
    ],
    top.length > 0 && [
      html("h3", {}, "Top tiles"),
      html(
        "div",
        { id: "top-tiles" },
        top.map((tile, rank) => thumbnail(slide, tile, rank)),
      ),
    ],
    quiet(explainP(slide.false_alarm_rate)),
    html("p", { class: "actions" }, Object.entries(FILES).map(download)),
    quiet(`Scored on ${moment(slide.finished)} by revision ${slide.revision}.`),
  );
  select(null);
}

function summary(slide) {
  const { slide_rank: rank, artefacts, tiles } = slide;
  const leftOut = Object.entries({
    inked: artefacts.ink,
    "out of focus": artefacts.blur,
    unreadable: slide.rejected,
  }).flatMap(([why, number]) => (number ? `${count(number)} ${why}` : []));
  return facts({
    "Slide score": [
      html("strong", {}, figure(slide.slide_score)),
      rank &&
        `, above ${count(rank.slides - rank.as_high)} of ${counted(rank.slides, "calibration slide")}`,
    ],
    Flagged:
      tiles > 0 &&
      `${count(slide.flagged)} of ${counted(tiles, "tile")} (${percent(slide.flagged_share)})`,
    "Left out": leftOut.length > 0 && leftOut.join(", "),
    "Scan quality": slide.quality,
    "Slide id": slide.slide !== slideName(slide) && given(slide.slide),
    Site: given(slide.site),
    Patient: slide.patient && given(slide.patient),
    Diagnosis: slide.label && given(slide.label),
  });
}

function thumbnail(slide, tile, rank) {
  const canvas = picture(null, "");
  const kind = tile.is_anomaly ? "flagged" : "not flagged";
  function visit() {
    goTo(tile, 0.3);
    select(tile);
  }
  const element = button(
    [slide.has_pixels && canvas, html("span", {}, figure(tile.score))],
    visit,
    {
      class: tile.is_anomaly ? "hot" : "",
      "aria-label": `Tile ${rank + 1}, ${kind}, ${numbers(tile)}`,
    },
  );
  element.tile = tile;
  if (slide.has_pixels) {
    readRegion(slide, tile, 128, opened.closed.signal).then(
      (image) => canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height),
      () => {}, // The viewer reads the same pixels, and says why they cannot be had.
    );
  }
  return element;
}

function regionRow(region, index) {
  const { length_mm, area_mm2, tiles, max_score } = region.properties.measurements;
  function visit() {
    const [xs, ys] = [0, 1].map((axis) =>
      ringsOf(region)
        .flatMap((ring) => ring.map((point) => point[axis]))
        .sort((a, b) => a - b),
    );
    goTo({ x: xs[0], y: ys[0], width: xs.at(-1) - xs[0], height: ys.at(-1) - ys[0] }, 0.6);
  }
  const length = `${figure(length_mm)} mm`;
  return [
    button(length, visit, { class: "link", "aria-label": `Region ${index + 1}, ${length}` }),
    `${figure(area_mm2)} mm²`,
    count(tiles),
    figure(max_score),
  ];
}

function select(tile) {
  const { slide, scene } = opened;
  scene.selected = tile;
  repaint();
  markThumbnails();
  if (!tile) return fill(byId("slide-tile"), quiet("Click a tile to see its score and label it."));
  async function pixels() {
    const file = await regionFile(slide, tile, Math.min(tile.width, 512));
    return [file, await createImageBitmap(file)];
  }
  fill(
    byId("slide-tile"),
    html(
      "div",
      { class: "spread" },
      html("span", {}, tile.message ?? numbers(tile)),
      verdict(tile),
    ),
    tile.status === "ok" && labelButtons(tileForFeedback(slide, tile), markThumbnails),
    tile.is_anomaly && slide.has_pixels && nearestButton(pixels),
  );
}

function markThumbnails() {
  for (const element of document.querySelectorAll("#top-tiles button")) {
    const label = opened && labelOf(tileForFeedback(opened.slide, element.tile));
    element.ariaCurrent = element.tile === opened?.scene.selected;
    element.classList.toggle("labelled", typeof label === "boolean");
  }
}

for (const [key, id] of Object.entries({ h: "show-heat", o: "show-regions" })) {
  byId(id).addEventListener("change", repaint);
  addEventListener("keydown", (event) => {
    const isPlain = !(event.ctrlKey || event.metaKey || event.altKey);
    if (isPlain && !byId("slide-view").hidden && event.key.toLowerCase() === key) byId(id).click();
  });
}
addEventListener("hashchange", close);
