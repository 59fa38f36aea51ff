// What the viewer draws of one slide: its tissue, the heat, the regions' outlines and one tile.

import { byId, showError } from "./dom.js";
import { heatColour } from "./heat.js";
import { Pyramid } from "./pyramid.js";
import { readRegion } from "./slides.js";
import { repaint } from "./viewer.js";

const ARTEFACT = [70, 110, 150];
const TISSUE = [214, 196, 216, 255];
const OUTLINE = "#007a4d"; // Green stands apart from both H&E and the heat.
// As a tile grows between these sizes on the screen, its heat fades to a frame, to show the cells.
const [FADE_FROM, FADE_TO] = [50, 130];

export class Scene {
  selected = null;

  /** `heat` has a pixel for each tile. `regions` are GeoJSON features. */
  constructor(slide, tiles, heat, regions, onPick) {
    const { width, height } = slide.bounds;
    Object.assign(this, { slide, tiles, heat, onPick, width, height, mpp: slide.slide_mpp[0] });
    this.marked = tiles.filter((tile) => tile.is_anomaly || tile.status === "artefact");
    this.outlines = new Path2D();
    for (const ring of regions.flatMap(ringsOf)) {
      ring.forEach(([x, y], index) => this.outlines[index ? "lineTo" : "moveTo"](x, y));
    }
    if (slide.has_pixels) {
      const read = (box, size, signal) => readRegion(slide, box, size, signal);
      this.pyramid = new Pyramid(slide.bounds, read, (failure) => {
        if (failure) showError(`Part of the slide cannot be shown. ${failure.message}`);
        repaint();
      });
    } else this.silhouette = this.#silhouette();
  }

  pick({ x, y }) {
    const point = { x, y, width: 0, height: 0 };
    this.onPick(this.tiles.find((tile) => overlaps(tile, point)) ?? null);
  }

  draw(context, view, zoom) {
    context.fillStyle = "#fff";
    context.fillRect(0, 0, this.width, this.height);
    if (this.pyramid) this.pyramid.draw(context, view, zoom * devicePixelRatio);
    else this.#drawGrid(context, this.silhouette);
    byId("viewer").ariaBusy = !(this.pyramid?.isLoaded ?? true);
    if (byId("show-heat").checked) this.#drawHeat(context, view, zoom);
    if (byId("show-regions").checked) {
      Object.assign(context, { strokeStyle: OUTLINE, lineJoin: "round" });
      context.lineWidth = Math.min(2.5, Math.max(0.75, (this.slide.tile.width * zoom) / 6)) / zoom;
      context.stroke(this.outlines);
    }
    if (this.selected) {
      const { x, y, width, height } = this.selected;
      for (const [colour, pixels] of Object.entries({ white: 5, black: 2 })) {
        Object.assign(context, { strokeStyle: colour, lineWidth: pixels / zoom });
        context.strokeRect(x, y, width, height);
      }
    }
  }

  drawOverview(context) {
    if (this.pyramid) this.pyramid.drawOverview(context);
    else this.#drawGrid(context, this.silhouette);
    if (byId("show-heat").checked) this.#drawGrid(context, this.heat);
  }

  #drawHeat(context, view, zoom) {
    const faded = this.pyramid
      ? (this.slide.tile.width * zoom - FADE_FROM) / (FADE_TO - FADE_FROM)
      : 0;
    this.#drawGrid(context, this.heat, Math.min(1, Math.max(0, 1 - faded)));
    if (faded <= 0) return;
    const inset = (context.lineWidth = 5 / zoom);
    for (const tile of this.marked.filter((tile) => overlaps(tile, view))) {
      const { heat_scale: scale } = this.slide;
      const colour = tile.is_anomaly
        ? heatColour(Math.max(tile.score, scale.low), scale)
        : ARTEFACT;
      context.strokeStyle = `rgb(${colour.slice(0, 3)})`;
      const { x, y, width, height } = tile;
      context.strokeRect(x + inset / 2, y + inset / 2, width - inset, height - inset);
    }
  }

  /** Stretches a picture with a pixel for each tile over the slide. */
  #drawGrid(context, picture, opacity = 1) {
    const { width, height } = this.slide.tile;
    context.save();
    context.beginPath();
    context.rect(0, 0, this.width, this.height);
    context.clip();
    Object.assign(context, { imageSmoothingEnabled: false, globalAlpha: opacity });
    context.drawImage(picture, 0, 0, picture.width * width, picture.height * height);
    context.restore();
  }

  /** Marks where the tissue was, which is all that is known once the pixels are deleted. */
  #silhouette() {
    const pixels = new ImageData(this.heat.width, this.heat.height);
    for (const { x, y, width, height } of this.tiles) {
      pixels.data.set(TISSUE, 4 * (Math.ceil(y / height) * pixels.width + Math.ceil(x / width)));
    }
    const canvas = new OffscreenCanvas(pixels.width, pixels.height);
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    return canvas;
  }
}

export const ringsOf = ({ geometry: { type, coordinates } }) =>
  type === "Polygon" ? coordinates : coordinates.flat();

const overlaps = (a, b) =>
  a.x <= b.x + b.width && b.x < a.x + a.width && a.y <= b.y + b.height && b.y < a.y + a.height;
