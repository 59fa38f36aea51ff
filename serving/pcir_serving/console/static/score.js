// Scores the patches that are dropped or chosen, and shows them most anomalous first.

import { call, get, post, query } from "./api.js";
import { writeCsv } from "./csv.js";
import { byId, counted, fill, given, html, notice, quiet, save } from "./dom.js";
import { onFiles } from "./drops.js";
import { legend, overlay, picture } from "./heat.js";
import { labelButtons, labelOf, setLabel } from "./labels.js";
import { plain } from "./messages.js";
import { served } from "./model.js";
import { nearestButton } from "./nearest.js";
import { driftAlarms, explainP, inDrift, inWords, numbers, uncalibrated } from "./verdicts.js";
import { verdict } from "./verdicts.js";

const MAX_PATCHES = 256; // Each takes two canvases.
const IMAGE = /\.(png|jpe?g|tiff?|webp|bmp|jp2)$/i;
const COLUMNS = "path site slide status score p_value is_anomaly calibrated message revision";

let request = new AbortController();

/** The patches that are shown, each with its result, `path`, `image` and `revision`. */
export let scored = [];

/** Gives what /v1/feedback needs to know of a patch. */
export const forFeedback = ({ path, site, slide, revision, is_anomaly, file, mpp }) => ({
  path: path.replace(/\p{Cc}/gu, "�"),
  site,
  slide,
  revision,
  is_anomaly,
  mpp,
  image_id: `${file.size}-${file.lastModified}`, // Two drops may each have an a.png.
});

/** `files` are [relative path, File]. */
async function score(files, skipped) {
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
      const side = image && (await sideOf(file));
      patches.push({
        ...result,
        name,
        path: folder + name,
        file,
        image,
        mpp: side && served.mpp ? (served.mpp * served.input_size) / side : null,
        revision: answer.revision,
      });
    }
    const [model, alarms] = await Promise.all([get("v1/model"), driftAlarms().catch(() => [])]);
    signal.throwIfAborted();
    show(patches, skipped, model);
    // The next drop may be from elsewhere, and must not be taken for this site's without a word.
    for (const id of ["site", "slide", "folder"]) byId(id).value = "";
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

/** The model's scale holds once a patch is resized to its input, so the file's follows from this. */
async function sideOf(file) {
  const image = await createImageBitmap(file).catch(() => null);
  return image && Math.max(image.width, image.height);
}

function show(patches, skipped, model) {
  const { site } = patches[0];
  const { heat_scale: scale } = Object.hasOwn(model.sites, site) ? model.sites[site] : model;
  const tissue = patches.filter((patch) => patch.status === "ok");
  const others = patches.filter((patch) => patch.status !== "ok");
  const flagged = tissue.filter((patch) => patch.is_anomaly).length;
  const rejected = others.filter((patch) => patch.status === "rejected").length;
  const bare = others.length - rejected;
  clear([
    html("strong", {}, `${flagged} of ${tissue.length} tissue patches flagged`),
    [" at ", given(site), "."],
    rejected > 0 && html("strong", { class: "error" }, ` ${counted(rejected, "file")} rejected.`),
    bare > 0 && ` ${counted(bare, "patch", "patches")} without tissue.`,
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
        trial.resembles && ["They look like those of ", given(trial.resembles), ". "],
        "Their verdicts may not be trustworthy.",
      ),
    quiet(explainP(model.false_alarm_rate)),
  );
}

function card(patch, scale) {
  const { status, image, heatmap } = patch;
  const subject = forFeedback(patch);
  const choose = (label) => setLabel(subject, label);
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
    patch.message && quiet(plain(patch.message)),
    status === "ok" && labelButtons(() => labelOf(subject), choose),
    patch.is_anomaly && nearestButton(async () => [patch.file, image]),
  );
}

onFiles("score", byId("patches"), { pattern: IMAGE, limit: MAX_PATCHES }, score);
byId("cancel-score").addEventListener("click", () => {
  request.abort();
  clear("Cancelled.");
});
byId("save-results").addEventListener("click", () =>
  save(writeCsv(COLUMNS.split(" "), scored), "pcir-scores.csv"),
);
