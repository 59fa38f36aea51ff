// Heat maps, in the colours of pcir/heatmaps.py.

import { html } from "./dom.js";

// From clear through green to yellow: H&E has neither colour, so heat is never taken for stain.
const RAMP = [[0, 130, 140, 0], [40, 200, 90, 110], [255, 240, 0, 190]];
const SIDE = 256;

/**
 * One scale for all of a site's patches, so that they compare. Heat begins at the site's threshold.
 * It is full at the region furthest from that, above or below, so normal tissue stays faint.
 */
export function heatRange(threshold, maps) {
  const reach = maps.flat(2).reduce((most, score) => Math.max(most, Math.abs(score - threshold)), 1e-6);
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
  const colours = map.flat().flatMap((score) => colour((score - low) / (high - low)));
  const heat = new OffscreenCanvas(map[0].length, map.length);
  heat.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(colours), heat.width), 0, 0);
  canvas.getContext("2d").drawImage(heat, 0, 0, canvas.width, canvas.height);
  return canvas;
}

export function ramp() {
  const canvas = html("canvas", { width: 32, height: 1, role: "img", "aria-label": "rises to" });
  return overlay(canvas, [[...Array(32).keys()]], [0, 31]);
}

function colour(level) {
  const place = Math.min(Math.max(level, 0), 1) * (RAMP.length - 1);
  const [below, above] = [RAMP[Math.floor(place)], RAMP[Math.ceil(place)]];
  return below.map((channel, index) => channel + (above[index] - channel) * (place % 1));
}
