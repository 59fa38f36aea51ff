// Heat maps, in the colours of pcir/heatmaps.py.

import { html } from "./dom.js";

// From clear through green to yellow: H&E has neither colour, so heat is never taken for stain.
const RAMP = [
  [0, 130, 140, 0],
  [40, 200, 90, 110],
  [255, 240, 0, 190],
];
const SIDE = 256;
const HEAT_SIDE = 48; // The browser smooths the rest of the way.

/**
 * One scale for the patches of one drop, as the API does not give that of pcir/heatmaps.py.
 * Heat begins at the site's threshold, and is full at the region furthest from it, above or below.
 */
export function heatRange(threshold, maps) {
  const reach = maps
    .flat(2)
    .reduce((most, score) => Math.max(most, Math.abs(score - threshold)), 1e-6);
  return [threshold, threshold + reach];
}

/** The image, stretched square as the model saw it. Null leaves the canvas blank. */
export function picture(image, label) {
  const canvas = html("canvas", { width: SIDE, height: SIDE, role: "img", "aria-label": label });
  if (image) canvas.getContext("2d").drawImage(image, 0, 0, SIDE, SIDE);
  return canvas;
}

/** Lays a map of any size over a canvas. */
export function overlay(canvas, map, [low, high]) {
  // Colouring comes after enlarging, so that the hottest region stays the centre of the heat.
  const wide = map.map((row) => stretch(row, blend));
  const scores = stretch(wide, mix).flat();
  const colours = scores.flatMap((score) => between(RAMP, (2 * (score - low)) / (high - low), mix));
  const heat = new OffscreenCanvas(HEAT_SIDE, HEAT_SIDE);
  heat
    .getContext("2d")
    .putImageData(new ImageData(Uint8ClampedArray.from(colours), HEAT_SIDE), 0, 0);
  canvas.getContext("2d").drawImage(heat, 0, 0, canvas.width, canvas.height);
  return canvas;
}

export function ramp() {
  const canvas = html("canvas", { width: 32, height: 1, role: "img", "aria-label": "rises to" });
  return overlay(canvas, [[...Array(32).keys()]], [0, 31]);
}

const blend = (a, b, share) => a + (b - a) * share;

const mix = (a, b, share) => a.map((value, index) => blend(value, b[index], share));

/** The item at a fractional index, or at the nearer end. */
function between(items, index, join) {
  const place = Math.min(Math.max(index, 0), items.length - 1);
  return join(items[Math.floor(place)], items[Math.ceil(place)], place % 1);
}

const stretch = (items, join) =>
  Array.from({ length: HEAT_SIDE }, (_, index) =>
    between(items, ((index + 0.5) * items.length) / HEAT_SIDE - 0.5, join),
  );
