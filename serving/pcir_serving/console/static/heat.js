// Heat on the server's fixed scale, {low, high, ramp}, drawn as pcir/imaging/heatmaps.py draws it.

import { figure, html } from "./dom.js";

const SIDE = 256;
const HEAT_SIDE = 64; // The browser smooths the rest of the way.

/** Gives a score's RGBA, which is clear below the threshold. */
export const heatColour = (score, { low, high, ramp }) =>
  score >= low
    ? between(ramp, ((ramp.length - 1) * (score - low)) / (high - low), mix)
    : [0, 0, 0, 0];

/** Draws an image stretched square, as the model saw it. Null leaves the canvas blank. */
export function picture(image, label) {
  const canvas = html("canvas", { width: SIDE, height: SIDE, role: "img", "aria-label": label });
  if (image) canvas.getContext("2d").drawImage(image, 0, 0, SIDE, SIDE);
  return canvas;
}

/** Lays a flagged patch's map over a canvas, shifted so that its mean is the patch's score. */
export function overlay(canvas, map, score, scale) {
  const wide = map.map((row) => stretch(row, blend));
  const cells = stretch(wide, mix).flat();
  const mean = cells.reduce((sum, cell) => sum + cell) / cells.length;
  const colours = cells.map((cell) => heatColour(cell - mean + score, scale));
  canvas.getContext("2d").drawImage(bitmap(colours, HEAT_SIDE), 0, 0, canvas.width, canvas.height);
  return canvas;
}

/** Makes the scale's legend, with its ends as numbers. */
export function legend(scale) {
  const steps = Array.from({ length: 32 }, (_, step) => blend(scale.low, scale.high, step / 31));
  const canvas = html("canvas", { width: 32, height: 1, role: "img", "aria-label": "to" });
  const colours = steps.map((score) => heatColour(score, scale));
  canvas.getContext("2d").drawImage(bitmap(colours, 32), 0, 0);
  return html(
    "span",
    {},
    `Flagged: cut-off ${figure(scale.low)}`,
    canvas,
    `${figure(scale.high)}+`,
  );
}

function bitmap(colours, width) {
  const pixels = new ImageData(Uint8ClampedArray.from(colours.flat()), width);
  const canvas = new OffscreenCanvas(width, pixels.height);
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

const blend = (a, b, share) => a + (b - a) * share;

const mix = (a, b, share) => a.map((value, index) => blend(value, b[index], share));

/** Gives the item at a fractional index, or at the nearer end. */
function between(items, index, join) {
  const place = Math.min(Math.max(index, 0), items.length - 1);
  return join(items[Math.floor(place)], items[Math.ceil(place)], place % 1);
}

const stretch = (items, join) =>
  Array.from({ length: HEAT_SIDE }, (_, index) =>
    between(items, ((index + 0.5) * items.length) / HEAT_SIDE - 0.5, join),
  );
