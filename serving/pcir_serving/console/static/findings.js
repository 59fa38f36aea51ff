// What the model found on the open slide: the viewer, and the findings, each a key from its place.

import { button, byId, count, counted, facts, figure, fill, given, html } from "./dom.js";
import { moment, percent, quiet, save, table } from "./dom.js";
import { legend, picture } from "./heat.js";
import { onKeys } from "./keys.js";
import { labelButtons, labelOf, loadLabels, setLabel } from "./labels.js";
import { nearestButton } from "./nearest.js";
import { Scene, ringsOf } from "./scene.js";
import { readRegion, readTiles, regionFile, slideFile, slideVerdict } from "./slides.js";
import { tileForFeedback } from "./slides.js";
import { explainP, numbers, verdict } from "./verdicts.js";
import { goTo, repaint, showScene } from "./viewer.js";

const [TOP_TILES, TOP_REGIONS] = [12, 50];
const FILES = {
  "regions.geojson": "Regions for QuPath",
  "tiles.geojson": "Tiles for QuPath",
  "tiles.csv": "Tiles as CSV",
};

let shown = null; // {slide, scene, top, closed}

export const readFindings = (slide) =>
  Promise.all([
    readTiles(slide),
    slideFile(slide, "overlay.png").then(createImageBitmap),
    slideFile(slide, "regions.geojson").then(
      async (file) => JSON.parse(await file.text()).features,
    ),
    loadLabels(slide),
  ]);

export function closeFindings() {
  shown?.closed.abort();
  shown?.scene.pyramid?.close();
  shown = null;
  showScene(null);
}

/** `findings` are those of `readFindings`. A slide that could not be read has none. */
export function showFindings(slide, findings) {
  byId("slide-stage").hidden = byId("slide-tile").hidden = !findings;
  fill(byId("slide-verdict"), html("span", { class: "quiet" }, "Model: "), slideVerdict(slide));
  if (!findings) {
    return fill(
      byId("slide-findings"),
      facts({ Site: given(slide.site), File: given(slide.path) }),
    );
  }
  const [tiles, heat, regions] = findings;
  const top = slide.top_tiles
    .slice(0, TOP_TILES)
    .map(({ x, y }) => tiles.find((tile) => tile.x === x && tile.y === y));
  const scene = new Scene(slide, tiles, heat, regions, select);
  shown = { slide, scene, top, closed: new AbortController() };
  showScene(scene);
  const swatch = (kind, text) => html("span", {}, html("span", { class: `swatch ${kind}` }), text);
  fill(
    byId("slide-legend"),
    legend(slide.heat_scale),
    swatch("artefact", "Ink or blur"),
    swatch("outline", "Region"),
  );
  const download = ([name, text]) =>
    button(text, async () => save(await slideFile(slide, name), `${slide.folder}-${name}`), {
      class: "link",
    });
  const regionRows = regions.slice(0, TOP_REGIONS).map(regionRow);
  fill(
    byId("slide-findings"),
    html("div", { id: "top-tiles", role: "group", "aria-label": "Top tiles" }, top.map(thumbnail)),
    regions.length > 0 && [
      html("h3", {}, `${counted(regions.length, "region")}, the longest first`),
      table("Regions", ["Length", "Area", "Tiles", "Top score"], regionRows),
    ],
    summary(slide),
    quiet(explainP(slide.false_alarm_rate)),
    html("p", { class: "actions" }, Object.entries(FILES).map(download)),
    quiet(
      given(slide.path),
      `, scored on ${moment(slide.finished)} by revision ${slide.revision}.`,
    ),
  );
  byId("slide-findings").scrollTop = 0;
  select(null);
  byId("viewer-canvas").focus({ preventScroll: true });
}

function summary(slide) {
  const { artefacts, tiles, p_value: p } = slide;
  const leftOut = Object.entries({
    inked: artefacts.ink,
    "out of focus": artefacts.blur,
    unreadable: slide.rejected,
  }).flatMap(([why, number]) => (number ? `${count(number)} ${why}` : []));
  return facts({
    "Slide score": [figure(slide.slide_score), p !== null && ` · p ${figure(p)}`],
    Flagged:
      tiles > 0 &&
      `${count(slide.flagged)} of ${counted(tiles, "tile")} (${percent(slide.flagged_share)})`,
    "Left out": leftOut.length > 0 && leftOut.join(", "),
    Site: given(slide.site),
    "Sent as": slide.label && given(slide.label),
  });
}

function thumbnail(tile, rank) {
  const { slide, closed } = shown;
  const canvas = picture(null, "");
  const kind = tile.is_anomaly ? "flagged" : "not flagged";
  if (slide.has_pixels) {
    readRegion(slide, tile, 128, closed.signal).then(
      (image) => canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height),
      () => {}, // The viewer reads the same pixels, and says why they cannot be had.
    );
  }
  return button(
    [slide.has_pixels && canvas, html("span", {}, figure(tile.score))],
    () => visit(tile),
    {
      class: tile.is_anomaly ? "hot" : "",
      "aria-label": `Tile ${rank + 1}, ${kind}, ${numbers(tile)}`,
    },
  );
}

function regionRow(region, index) {
  const { length_mm, area_mm2, tiles, max_score } = region.properties.measurements;
  function show() {
    const [xs, ys] = [0, 1].map((axis) =>
      ringsOf(region)
        .flatMap((ring) => ring.map((point) => point[axis]))
        .sort((a, b) => a - b),
    );
    goTo({ x: xs[0], y: ys[0], width: xs.at(-1) - xs[0], height: ys.at(-1) - ys[0] }, 0.6);
  }
  const length = `${figure(length_mm)} mm`;
  return [
    button(length, show, { class: "link", "aria-label": `Region ${index + 1}, ${length}` }),
    `${figure(area_mm2)} mm²`,
    count(tiles),
    figure(max_score),
  ];
}

function visit(tile) {
  goTo(tile, 0.3);
  select(tile);
}

function visitNext({ shiftKey }) {
  if (!shown?.top.length) return;
  const { top, scene } = shown;
  const at = top.indexOf(scene.selected);
  visit(top.at(shiftKey ? Math.max(at, 0) - 1 : (at + 1) % top.length));
}

function select(tile) {
  const { slide, scene } = shown;
  scene.selected = tile;
  repaint();
  markThumbnails();
  if (!tile) {
    const help = ["Press ", html("kbd", {}, "T"), " for the next top tile, or click any tile."];
    return fill(byId("slide-tile"), quiet(help));
  }
  async function pixels() {
    const file = await regionFile(slide, tile, Math.min(tile.width, 512));
    return [file, await createImageBitmap(file)];
  }
  const patch = tileForFeedback(slide, tile);
  const choose = (label) => setLabel(patch, label).then(markThumbnails);
  fill(
    byId("slide-tile"),
    html(
      "div",
      { class: "spread" },
      html("span", {}, "Tile: ", tile.message ?? numbers(tile)),
      verdict(tile),
    ),
    tile.status === "ok" && labelButtons(() => labelOf(patch), choose, ["L", "X", "R"]),
    tile.is_anomaly && slide.has_pixels && nearestButton(pixels),
  );
}

function markThumbnails() {
  for (const [rank, element] of document.querySelectorAll("#top-tiles button").entries()) {
    const tile = shown?.top[rank];
    const label = tile && labelOf(tileForFeedback(shown.slide, tile));
    element.ariaCurrent = tile === shown?.scene.selected;
    element.classList.toggle("labelled", typeof label === "boolean");
  }
}

const pressLabel = (index) => () =>
  shown && document.querySelectorAll("#slide-tile .labels button")[index]?.click();

for (const id of ["show-heat", "show-regions"]) byId(id).addEventListener("change", repaint);
onKeys(
  "slide",
  {
    h: () => byId("show-heat").click(),
    o: () => byId("show-regions").click(),
    t: visitNext,
    l: pressLabel(0),
    x: pressLabel(1),
    r: pressLabel(2),
  },
  ["t"],
);
