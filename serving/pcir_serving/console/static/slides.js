// What the server has of scored slides. A slide is a row of the worklist.

import { call, get, query } from "./api.js";
import { readCsv } from "./csv.js";
import { badge, given, html, moment } from "./dom.js";

export const DIAGNOSES = { normal: "Normal", anomalous: "Anomalous", undetermined: "Can't tell" };

/** Gives a page of the worklist. `filters` are those of an address, where `all` is a state too. */
export const page = ({ state = "unreviewed", ...filters }) =>
  get(`v1/worklist?${query({ ...filters, state: state === "all" ? "" : state })}`);

export const slideUrl = ({ id }) => `v1/worklist/${encodeURIComponent(id)}`;

/** The filters travel with the address, so that Next means the same after a reload. */
export const slideLink = ({ id }, filters = {}) => `#slide/${id}?${query(filters)}`;

export const slideFile = (slide, name) => call("GET", `${slideUrl(slide)}/files/${name}`);

/**
 * Names a slide by its case and its own id. Without those, its folder and its file stand in, and
 * a part of the hash of its contents tells apart files that have nothing else.
 */
function namesOf({ patient, slide, folder, path }) {
  const parts = path.split(/[/\\]/).filter(Boolean);
  const [file, parent] = [parts.at(-1), parts.at(-2)];
  const isNamedByFile = slide === folder || file?.replace(/\.[^.]*$/, "") === slide;
  const place = patient ?? parent;
  return {
    case: place ?? (folder ? `#${folder.slice(-6)}` : "–"),
    slide: isNamedByFile ? file : slide,
  };
}

export function title(slide) {
  const names = namesOf(slide);
  return [given(names.case), " · ", given(names.slide)];
}

export function slideVerdict({ slide_score: score, is_anomaly: isFlagged, quality }) {
  if (score === null) return badge(quality);
  return badge(isFlagged === null ? "no_verdict" : isFlagged ? "flagged" : "not_flagged");
}

export const diagnosis = ({ diagnosis }) =>
  html("strong", { class: `diagnosis ${diagnosis}` }, DIAGNOSES[diagnosis]);

export const signature = ({ by, time }) => [given(by), `, ${moment(time)}`];

/** Gives a box of a slide as a JPEG whose longer side is `size`. */
export const regionFile = (slide, { x, y, width, height }, size, signal) =>
  call("GET", `${slideUrl(slide)}/region?${query({ x, y, width, height, size })}`, { signal });

export const readRegion = (...asked) => regionFile(...asked).then(createImageBitmap);

export async function readTiles(slide) {
  const text = await (await slideFile(slide, "tiles.csv")).text();
  return Array.from(readCsv(text), (row) => ({
    x: +row.x,
    y: +row.y,
    width: +row.width,
    height: +row.height,
    status: row.status,
    score: row.score ? +row.score : null,
    p_value: row.p_value ? +row.p_value : null,
    is_anomaly: row.is_anomaly === "true",
    message: row.message || null,
  }));
}

/** Gives what /v1/feedback needs to know of a tile. A slide manifest reads this path back. */
export const tileForFeedback = ({ id, file, site, slide, patient, revision, slide_mpp }, tile) => ({
  path: `${file}#xywh=${tile.x},${tile.y},${tile.width},${tile.height}`,
  site,
  slide,
  patient,
  revision,
  is_anomaly: tile.is_anomaly,
  mpp: slide_mpp[0],
  image_id: id,
});
