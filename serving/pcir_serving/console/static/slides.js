// What the server has of scored slides. An entry is a row of a worklist, with its `job`.

import { call, get, query } from "./api.js";
import { readCsv } from "./csv.js";

const worklists = new Map(); // By job. A finished job never changes.

export async function slideJobs() {
  const { jobs } = await get("v1/jobs");
  return jobs.filter((job) => job.state === "done" && job.kind === "slides");
}

/** Gives the entries of these jobs. */
export async function entriesOf(jobs) {
  for (const job of jobs.filter(({ id }) => !worklists.has(id))) {
    const { slides } = await get(`v1/jobs/${job.id}/slides`).catch((error) => {
      if (error.status === 404) return { slides: [] }; // Its files are gone, and others' are not.
      throw error;
    });
    worklists.set(
      job.id,
      slides.map((entry) => ({ ...entry, job: job.id, scored: job.ended })),
    );
  }
  return jobs.flatMap(({ id }) => worklists.get(id));
}

export const slideUrl = ({ job, index }) => `v1/jobs/${job}/slides/${index}`;

export const slideLink = ({ job, index }) => `#slide/${job}/${index}`;

export const slideFile = (entry, name) => call("GET", `${slideUrl(entry)}/files/${name}`);

/** Gives the user's own id of a slide, or else its file's name. */
export const slideName = ({ slide, folder, path }) =>
  slide === folder
    ? path
        .split(/[/\\]/)
        .slice(path.endsWith(".dcm") ? -2 : -1)
        .join("/")
    : slide;

/** Gives a box of a slide as a JPEG whose longer side is `size`. */
export const regionFile = (entry, { x, y, width, height }, size, signal) =>
  call("GET", `${slideUrl(entry)}/region?${query({ x, y, width, height, size })}`, { signal });

export const readRegion = (...asked) => regionFile(...asked).then(createImageBitmap);

export async function readTiles(entry) {
  const text = await (await slideFile(entry, "tiles.csv")).text();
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
export const tileForFeedback = ({ file, site, slide, patient, revision }, tile) => ({
  path: `${file}#xywh=${tile.x},${tile.y},${tile.width},${tile.height}`,
  site,
  slide,
  patient,
  revision,
  is_anomaly: tile.is_anomaly,
});
