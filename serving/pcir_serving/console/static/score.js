// Scores the patches that are dropped or chosen, and shows them most anomalous first.

import { call, get, post, query } from "./api.js";
import { writeCsv } from "./csv.js";
import { byId, counted, fill, given, html, notice, quiet, reporting, save } from "./dom.js";
import { legend, overlay, picture } from "./heat.js";
import { nearestButton } from "./nearest.js";
import { driftAlarms, explainP, inDrift, inWords, labelButtons, numbers } from "./verdicts.js";
import { uncalibrated, verdict } from "./verdicts.js";

const MAX_PATCHES = 256; // Each takes two canvases.
const IMAGE = /\.(png|jpe?g|tiff?|webp|bmp|jp2)$/i;
const COLUMNS = "path site slide status score p_value is_anomaly calibrated message revision";

let request = new AbortController();

/** The patches that are shown, each with its result, `path`, `image` and `revision`. */
export let scored = [];

/** Gives what /v1/feedback needs to know of a patch. */
export const forFeedback = ({ path, site, slide, revision, is_anomaly }) => ({
  path: path.replace(/\p{Cc}/gu, "�"),
  site,
  slide,
  revision,
  is_anomaly,
});

/** `files` are [relative path, File]. */
async function score(files, skipped = 0) {
  if (!files.length) throw new Error("That folder holds no PNG, JPEG, TIFF, WebP or BMP files.");
  if (files.length > MAX_PATCHES) {
    throw new Error(`That is over ${MAX_PATCHES} files. Put them in a zip, and start a job.`);
  }
  request.abort();
  const { signal } = (request = new AbortController());
  const form = new FormData();
  for (const [, file] of files) form.append("images", file);
  const [site, slide, monitor] = [byId("site").value, byId("slide").value, byId("monitor").checked];
  const folder = byId("folder")
    .value.trim()
    .replace(/[^/\\]$/, "$&/");
  clear("Scoring…");
  byId("cancel-score").hidden = false;
  try {
    const parameters = query({ site, slide, monitor, heatmap: true });
    const answer = await post(`v1/score?${parameters}`, form, { signal });
    const patches = [];
    for (const [index, result] of answer.results.entries()) {
      const [name, file] = files[index];
      const image = result.status === "rejected" ? null : await thumbnail(file, signal);
      patches.push({
        ...result,
        name,
        path: folder + name,
        file,
        image,
        revision: answer.revision,
      });
    }
    const [model, alarms] = await Promise.all([get("v1/model"), driftAlarms().catch(() => [])]);
    signal.throwIfAborted();
    show(patches, skipped, model);
    warn(patches[0], alarms, monitor ? null : answer.drift, model);
  } catch (error) {
    if (!signal.aborted) clear();
    throw error;
  }
}

function clear(status) {
  scored = [];
  fill(byId("score-status"), status);
  for (const id of ["results", "heat-legend", "score-warnings"]) fill(byId(id));
  byId("save-results").hidden = byId("cancel-score").hidden = true;
}

/** The server converts a format that it reads and the browser does not, such as TIFF. */
const thumbnail = (file, signal) =>
  createImageBitmap(file, { resizeWidth: 256, resizeHeight: 256, resizeQuality: "medium" })
    .catch(() => call("POST", "v1/preview", { body: file, signal }).then(createImageBitmap))
    .catch(() => null);

function show(patches, skipped, model) {
  const { site } = patches[0];
  const { heat_scale: scale } = Object.hasOwn(model.sites, site) ? model.sites[site] : model;
  const tissue = patches.filter((patch) => patch.status === "ok");
  const others = patches.filter((patch) => patch.status !== "ok");
  const flagged = tissue.filter((patch) => patch.is_anomaly).length;
  clear([
    html("strong", {}, `${flagged} of ${tissue.length} tissue patches flagged`),
    [" at ", given(site), "."],
    skipped > 0 && ` ${counted(skipped, "other file")} passed over.`,
  ]);
  scored = [...tissue.toSorted((a, b) => b.score - a.score), ...others];
  fill(byId("heat-legend"), legend(scale));
  byId("save-results").hidden = false;
  fill(
    byId("results"),
    scored.map((patch) => card(patch, scale)),
  );
}

/** `trial` is the drift of these patches alone, if they were kept out of the site's. */
function warn({ site, calibrated }, alarms, trial, model) {
  fill(
    byId("score-warnings"),
    !calibrated && uncalibrated(site),
    inDrift(site, alarms),
    trial?.state === "drift" &&
      notice(
        "bad",
        `These patches are unlike the calibration (${inWords(trial.changes)}). `,
        "Their verdicts may not be trustworthy.",
      ),
    quiet(explainP(model.false_alarm_rate)),
  );
}

function card(patch, scale) {
  const { status, image, heatmap } = patch;
  const heat =
    heatmap &&
    patch.is_anomaly &&
    overlay(picture(image, "Its heat map"), heatmap, patch.score, scale);
  return html(
    "li",
    { class: "card" },
    image && html("div", { class: "pictures" }, picture(image, "The patch"), heat),
    html("div", { class: "spread" }, html("span", {}, given(patch.name)), verdict(patch)),
    status !== "rejected" && quiet(numbers(patch)),
    patch.message && quiet(patch.message),
    status === "ok" && labelButtons(forFeedback(patch)),
    patch.is_anomaly && nearestButton(async () => [patch.file, image]),
  );
}

/** Takes every dropped file, and the images in dropped folders. */
async function scoreDropped(items) {
  const files = [];
  let skipped = 0;
  async function walk(folder) {
    const reader = folder.createReader();
    const next = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    for (let entries = await next(); entries.length; entries = await next()) {
      for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
        if (files.length > MAX_PATCHES) return;
        if (entry.isDirectory) await walk(entry);
        else if (!IMAGE.test(entry.name)) skipped += 1;
        else files.push([entry.fullPath.slice(1), await new Promise(entry.file.bind(entry))]);
      }
    }
  }
  for (const [entry, file] of items) {
    if (entry?.isDirectory) await walk(entry);
    else if (file) files.push([file.name, file]);
  }
  await score(files, skipped);
}

byId("patches").addEventListener("change", ({ target }) => {
  const files = [...target.files].map((file) => [file.name, file]);
  target.value = ""; // Or choosing the same files for another site would do nothing.
  if (files.length) reporting(() => score(files));
});
byId("cancel-score").addEventListener("click", () => {
  request.abort();
  clear("Cancelled.");
});
byId("save-results").addEventListener("click", () =>
  save(writeCsv(COLUMNS.split(" "), scored), "pcir-scores.csv"),
);

// The whole page takes the drop: on a near miss, the browser would leave it to open the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (byId("score-view").hidden || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop").classList.toggle("over", type === "dragover");
    if (type !== "drop") return;
    // The items are gone once this handler has returned.
    const items = [...event.dataTransfer.items].map((i) => [i.webkitGetAsEntry(), i.getAsFile()]);
    reporting(() => scoreDropped(items));
  });
}
