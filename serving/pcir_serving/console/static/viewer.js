// Pans and zooms over a slide, with a scale bar and a minimap. Boxes are in the slide's pixels.
//
// It is our own since the page's policy forbids markup from strings, and each block needs the key.

import { byId, figure } from "./dom.js";
import { onKeys } from "./keys.js";

const MAX_ZOOM = 4; // Screen pixels for one of the slide's.
const CLICK_PIXELS = 4; // A press that moves further is a drag.
const MINIMAP_SIDE = 140;
const PANS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const [canvas, minimap] = [byId("viewer-canvas"), byId("minimap")];
const pointers = new Map();

let scene = null;
let centre = { x: 0, y: 0 };
let zoom = 1;
let isFitted = true;
let dragged = 0;
let frame = null;

/**
 * Shows all of a scene, or nothing for null. A scene has `width`, `height` and `mpp`, and the
 * methods `draw(context, view, zoom)`, `drawOverview(context)` and `pick(point)`.
 */
export function showScene(shown) {
  scene = shown;
  fit();
}

/** Centres a box, at a zoom at which it fills `share` of the view. */
export function goTo({ x, y, width, height }, share) {
  move({ x: x + width / 2, y: y + height / 2 }, share * zoomToFit(width, height));
}

export function repaint() {
  frame ??= requestAnimationFrame(paint);
}

function fit() {
  if (scene) goTo({ x: 0, y: 0, width: scene.width, height: scene.height }, 0.96);
  isFitted = true;
  repaint();
}

const zoomToFit = (width, height) =>
  Math.min(canvas.clientWidth / width, canvas.clientHeight / height);

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const allowed = (wanted) => clamp(wanted, zoomToFit(scene.width, scene.height) / 2, MAX_ZOOM);

function move({ x, y }, wanted = zoom) {
  if (!scene) return;
  centre = { x: clamp(x, 0, scene.width), y: clamp(y, 0, scene.height) };
  [zoom, isFitted] = [allowed(wanted), false];
  repaint();
}

/** Zooms so that a point of the slide stays where it is on the screen. */
function zoomBy(factor, point = centre) {
  if (!scene) return;
  const ratio = zoom / allowed(zoom * factor);
  const [x, y] = ["x", "y"].map((axis) => point[axis] + (centre[axis] - point[axis]) * ratio);
  move({ x, y }, zoom * factor);
}

const panBy = (right, down) => move({ x: centre.x + right / zoom, y: centre.y + down / zoom });

function onSlide({ clientX, clientY }) {
  const { left, top, width, height } = canvas.getBoundingClientRect();
  return {
    x: centre.x + (clientX - left - width / 2) / zoom,
    y: centre.y + (clientY - top - height / 2) / zoom,
  };
}

function paint() {
  frame = null;
  const { clientWidth, clientHeight } = canvas;
  canvas.width = Math.round(clientWidth * devicePixelRatio);
  canvas.height = Math.round(clientHeight * devicePixelRatio);
  if (!scene || !clientWidth || !zoom) return;
  const [width, height] = [clientWidth / zoom, clientHeight / zoom];
  const view = { x: centre.x - width / 2, y: centre.y - height / 2, width, height };
  const context = canvas.getContext("2d");
  context.scale(zoom * devicePixelRatio, zoom * devicePixelRatio);
  context.translate(-view.x, -view.y);
  scene.draw(context, view, zoom);
  paintScaleBar(scene.mpp / zoom);
  paintMinimap(view);
}

function paintScaleBar(micronsAPixel) {
  const most = 140 * micronsAPixel;
  const power = 10 ** Math.floor(Math.log10(most));
  const microns = [5, 2, 1].map((digit) => digit * power).find((length) => length <= most);
  byId("scale-line").style.width = `${microns / micronsAPixel}px`;
  byId("scale-text").textContent =
    microns >= 1000 ? `${figure(microns / 1000)} mm` : `${figure(microns)} µm`;
}

function paintMinimap(view) {
  minimap.hidden = view.width >= scene.width && view.height >= scene.height;
  const scale = MINIMAP_SIDE / Math.max(scene.width, scene.height);
  [minimap.width, minimap.height] = [scene.width, scene.height].map((s) => Math.ceil(s * scale));
  const context = minimap.getContext("2d");
  context.scale(scale, scale);
  scene.drawOverview(context);
  Object.assign(context, { strokeStyle: "#1f1b29", lineWidth: 1.5 / scale });
  context.strokeRect(view.x, view.y, view.width, view.height);
}

canvas.addEventListener("pointerdown", (event) => {
  canvas.setPointerCapture(event.pointerId);
  if (!pointers.size) dragged = 0;
  pointers.set(event.pointerId, event);
});
canvas.addEventListener("pointermove", (event) => {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  pointers.set(event.pointerId, event);
  const apart = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
  dragged += apart(before, event);
  const other = [...pointers.values()].find((pointer) => pointer !== event);
  if (other) zoomBy(apart(event, other) / (apart(before, other) || 1), onSlide(other));
  else panBy(before.clientX - event.clientX, before.clientY - event.clientY);
});
for (const type of ["pointerup", "pointercancel"]) {
  canvas.addEventListener(type, (event) => pointers.delete(event.pointerId));
}
canvas.addEventListener("click", (event) => dragged < CLICK_PIXELS && scene?.pick(onSlide(event)));
canvas.addEventListener("dblclick", (event) => zoomBy(2, onSlide(event)));
canvas.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 33 : event.ctrlKey ? 5 : 1); // A pinch sets ctrlKey.
    zoomBy(2 ** (-clamp(pixels, -300, 300) / 240), onSlide(event));
  },
  { passive: false },
);
const KEYS = { "+": () => zoomBy(2), "=": () => zoomBy(2), "-": () => zoomBy(1 / 2), 0: fit };
for (const [key, ways] of Object.entries(PANS)) {
  KEYS[key] = () => panBy(...ways.map((way) => (way * canvas.clientHeight) / 5));
}
onKeys("slide", { ...KEYS, Enter: () => scene?.pick(centre) }, Object.keys(KEYS));
minimap.addEventListener("click", ({ offsetX, offsetY }) =>
  move({
    x: (offsetX / minimap.width) * scene.width,
    y: (offsetY / minimap.height) * scene.height,
  }),
);
byId("zoom-in").addEventListener("click", () => zoomBy(2));
byId("zoom-out").addEventListener("click", () => zoomBy(1 / 2));
byId("zoom-fit").addEventListener("click", fit);
new ResizeObserver(() => (isFitted ? fit() : repaint())).observe(canvas);
