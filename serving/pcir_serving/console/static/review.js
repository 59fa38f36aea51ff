// What reviews show of the model: its measured error rates, random draws, and the export.

import { call, get, post, query } from "./api.js";
import { byId, count, counted, given, html, notice, offer, percent, quiet } from "./dom.js";
import { redraw, reporting, save, table } from "./dom.js";
import { served } from "./model.js";
import { drawPatches, drawTiles, restoreSample } from "./sample.js";
import { scored } from "./score.js";
import { page } from "./slides.js";
import { remaining, worklistLink } from "./worklist.js";

const PATCHES = ""; // As a source, where any other is a site's name.
const CHOSEN = { random: "at random", complete: "all in a period", selected: "by reviewers" };

export async function refreshReview() {
  const [measured, { slides }] = await Promise.all([get("v1/feedback"), page({ state: "all" })]);
  redraw(byId("rates"), [measured, served.revision], () => rates(measured));
  const seen = [...slides, ...measured.slides, ...measured.sites].map(({ site }) => site);
  const sources = [...new Set([...seen, ...Object.keys(served.sites)])].map((site) => [site, site]);
  if (tissuePatches().length) sources.push([PATCHES, "The patches under Score"]);
  offer(byId("sample-source"), sources);
  byId("open-draw").hidden = !remaining(undefined, "drawn");
  await restoreSample();
}

function rates({ slides, sites: patches }) {
  const all = [
    ...slides.map((site) => [counted(site.labels, "slide"), site]),
    ...patches.map((site) => [counted(site.labels, "patch", "patches"), site]),
  ];
  if (!all.length) return html("p", { class: "empty" }, "Nothing has been measured yet.");
  const interval = (rate, kind) =>
    rate
      ? [
          html("span", { class: kind }, percent(rate.value)),
          quiet(`${percent(rate.low)} to ${percent(rate.high)}, of ${count(rate.count)}`),
        ]
      : "–";
  const rows = all.map(([reviewed, site]) => {
    const bias = site.sampling === "selected" ? "biased" : "";
    return [
      given(site.site),
      site.revision === served.revision ? "in service" : site.revision,
      reviewed,
      CHOSEN[site.sampling],
      percent(site.promised_rate),
      interval(site.false_positive_rate, site.promise_broken ? "over" : bias),
      interval(site.sensitivity, bias),
      interval(site.precision, ""),
    ];
  });
  const headings = ["Site", "Model", "Reviewed", "Chosen", "Promised rate"];
  const measured = all.map(([, site]) => site);
  const selected = measured.find((site) => site.sampling === "selected");
  return [
    table("Rates", [...headings, "False-positive rate", "Sensitivity", "Precision"], rows),
    quiet("Under each rate are its 95% interval and the number that it rests on."),
    measured
      .filter((site) => site.sampling !== "selected" && site.revision === served.revision)
      .map(({ site, message, promise_broken: isBroken }) =>
        notice(isBroken ? "bad" : "", html("strong", {}, given(site), ". "), message),
      ),
    selected && notice("warn", html("strong", {}, "* Biased. "), selected.message),
  ];
}

const tissuePatches = () => scored.filter((patch) => patch.status === "ok");

async function drawSlides(site) {
  if (site === PATCHES) throw new Error("Choose a site to draw slides from.");
  const { ids } = await post(`v1/worklist/draw?${query({ site, revision: served.revision })}`);
  if (!ids.length) throw new Error("This site has no slide of the model in service left to draw.");
  location.hash = worklistLink({ state: "drawn", site });
}

const download = (sampling, name) => async () =>
  save(await call("GET", `v1/feedback?${query({ format: "csv", sampling })}`), name);

const ACTIONS = {
  "draw-slides": drawSlides,
  "draw-sample": (site) => (site === PATCHES ? drawPatches(tissuePatches()) : drawTiles(site)),
  "save-labels": download("", "pcir-reviews.csv"),
  "save-fair-labels": download("random", "pcir-unbiased-reviews.csv"),
};
for (const [id, action] of Object.entries(ACTIONS)) {
  byId(id).addEventListener("click", () => reporting(() => action(byId("sample-source").value)));
}
