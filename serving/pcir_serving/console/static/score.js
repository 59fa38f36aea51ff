// Scores the patches that are dropped or chosen, and shows them most anomalous first.

import { get, post, query } from "./api.js";
import { badge, byId, figure, fill, given, html, reporting } from "./dom.js";
import { heatRange, overlay, picture, ramp } from "./heat.js";

const MAX_PATCHES = 256; // Each takes two canvases.

let latest = 0;

async function score(files) {
  if (files.length > MAX_PATCHES) {
    throw new Error(
      `That is ${files.length} files, and the console shows ${MAX_PATCHES}. Start a job.`,
    );
  }
  const turn = ++latest;
  const form = new FormData();
  for (const file of files) form.append("images", file);
  const parameters = query({
    site: byId("site").value,
    slide: byId("slide").value,
    heatmap: "true",
  });
  fill(byId("results"));
  byId("heat-legend").hidden = true;
  fill(byId("score-status"), "Scoring…");
  try {
    const [answer, model] = await Promise.all([
      post(`v1/score?${parameters}`, form),
      get("v1/model"),
    ]);
    const patches = [];
    for (const [index, result] of answer.results.entries()) {
      const image = result.status === "rejected" ? null : await thumbnail(files[index]);
      patches.push({ ...result, name: files[index].name, image });
    }
    if (turn === latest) show(patches, answer.drift, model);
  } catch (error) {
    if (turn === latest) fill(byId("score-status"));
    throw error;
  }
}

/** Null for a format that the server reads and the browser does not, such as TIFF. */
const thumbnail = (file) =>
  createImageBitmap(file, { resizeWidth: 256, resizeHeight: 256, resizeQuality: "medium" }).catch(
    () => null,
  );

function show(patches, drift, model) {
  const { site, calibrated } = patches[0];
  const tissue = patches.filter((patch) => patch.status === "ok");
  const maps = tissue.map((patch) => patch.heatmap).filter(Boolean);
  const { threshold } = Object.hasOwn(model.sites, site) ? model.sites[site] : model;
  const range = heatRange(threshold, maps);
  const flagged = tissue.filter((patch) => patch.is_anomaly).length;
  fill(
    byId("score-status"),
    html("strong", {}, `${flagged} of ${tissue.length} tissue patches flagged`),
    [" at ", given(site), ". Drift: ", badge(drift.state)],
    !calibrated && " This site is not calibrated, so false alarms may be far more frequent.",
  );
  const [low, high] = range.map(figure);
  fill(byId("heat-legend"), `Heat, scaled to these patches: threshold ${low}`, ramp(), high);
  byId("heat-legend").hidden = !maps.length;
  const others = patches.filter((patch) => patch.status !== "ok");
  const ordered = [...tissue.toSorted((a, b) => b.score - a.score), ...others];
  fill(
    byId("results"),
    ordered.map((patch) => card(patch, range)),
  );
}

function card(patch, range) {
  const isScored = patch.status !== "rejected";
  const verdict = patch.status !== "ok" ? patch.status : patch.is_anomaly ? "anomalous" : "normal";
  const numbers = isScored && `score ${figure(patch.score)} · p ${figure(patch.p_value)}`;
  return html(
    "li",
    { class: "card" },
    isScored && pictures(patch, range),
    html("div", { class: "spread" }, html("span", {}, given(patch.name)), badge(verdict)),
    isScored && html("p", { class: "quiet" }, numbers),
    patch.message && html("p", { class: "quiet" }, patch.message),
    isScored &&
      !patch.image &&
      html("p", { class: "quiet" }, "This browser cannot show the image."),
  );
}

function pictures({ image, heatmap, status }, range) {
  const heat =
    heatmap && status === "ok" && overlay(picture(image, "Its heat map"), heatmap, range);
  return html("div", { class: "pictures" }, picture(image, "The patch"), heat);
}

function take(files) {
  if (files.length) reporting(byId("score-error"), () => score(files));
}

byId("patches").addEventListener("change", ({ target }) => {
  take([...target.files]);
  target.value = ""; // Or choosing the same files for another site would do nothing.
});

// The whole page takes the drop: on a near miss, the browser would leave it to open the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (byId("score-view").hidden || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") take([...event.dataTransfer.files]);
  });
}
