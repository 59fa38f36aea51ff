// A patch's verdict in words, and the warnings that qualify it.

import { get } from "./api.js";
import { badge, figure, given, html, notice, percent } from "./dom.js";
import { may } from "./session.js";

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
    "False positives may be far more frequent than promised, until the model is calibrated for it.",
  );

export const inWords = (changes) => changes.map((change) => change.text).join(", ");

/** Gives the sites in drift, each with what moved. A few bad slides cast no doubt on the others. */
export async function driftAlarms() {
  const { sites } = may("review") ? await get("v1/drift") : { sites: [] };
  const isGeneral = ({ bad_slides: bad, slides }) => !bad.length || 2 * bad.length > slides;
  return sites
    .filter((report) => report.state === "drift" && isGeneral(report))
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
