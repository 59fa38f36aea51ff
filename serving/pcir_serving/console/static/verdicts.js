// A patch's verdict in words, the warnings that qualify it, and a reviewer's own label for it.

import { call, get, jsonBody, post, query } from "./api.js";
import { readCsv } from "./csv.js";
import { badge, button, figure, given, html, notice, percent } from "./dom.js";

const labels = new Map(); // Those that the server has, by `identity`.

export const verdict = ({ status, is_anomaly }) =>
  badge(status !== "ok" ? status : is_anomaly ? "flagged" : "not_flagged");

export const numbers = ({ score, p_value }) => `score ${figure(score)} · p ${figure(p_value)}`;

export const explainP = (rate) =>
  "p is the share of lesion-free calibration patches that score at least as high. A patch is " +
  `flagged at p ≤ ${figure(rate)}, so about ${percent(rate)} of lesion-free tissue is flagged too.`;

export const uncalibrated = (site) =>
  notice(
    "warn",
    html("strong", {}, "This site is not calibrated: ", given(site), ". "),
    "False positives may be far more frequent than promised. Add it with pcir calibrate.",
  );

export const inWords = (changes) => changes.map((change) => change.text).join(", ");

/** Gives the sites whose live traffic is in drift, each with what moved. */
export async function driftAlarms() {
  const { sites } = await get("v1/drift");
  return sites
    .filter(({ state }) => state === "drift")
    .map(({ site, changes }) => ({ site, moved: inWords(changes) }));
}

/** Warns if a site is among the alarms. */
export function inDrift(site, alarms) {
  const alarm = alarms.find((alarm) => alarm.site === site);
  if (!alarm) return null;
  return notice(
    "bad",
    html("strong", {}, given(site), ` is in drift (${alarm.moved}). `),
    "Its verdicts may not be trustworthy. ",
    html("a", { href: `#drift/${encodeURIComponent(site)}` }, "See what moved"),
  );
}

/** Fetches the labels that a site's patches have been given under a revision. */
export async function loadLabels(site, revision) {
  const table = await call("GET", `v1/feedback?${query({ site, revision, format: "csv" })}`);
  for (const row of readCsv(await table.text())) {
    labels.set(identity({ ...row, revision }), row.label === "1");
  }
}

export const labelOf = (patch) => labels.get(identity(patch));

/** Makes the buttons that send a label. `patch` has the other fields of /v1/feedback. */
export function labelButtons(patch, onLabel) {
  const buttons = [true, false].map((label) =>
    button(label ? "Lesion" : "No lesion", async () => {
      await post("v1/feedback", jsonBody({ labels: [{ ...patch, label }] }));
      labels.set(identity(patch), label);
      mark();
      onLabel?.();
    }),
  );
  function mark() {
    buttons[0].ariaPressed = labelOf(patch) === true;
    buttons[1].ariaPressed = labelOf(patch) === false;
  }
  mark();
  return html("div", { class: "labels", role: "group", "aria-label": "Your label" }, buttons);
}

const identity = ({ revision, site, slide, path }) =>
  JSON.stringify([revision, site, slide || "", path]);
