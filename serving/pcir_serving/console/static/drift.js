// Every site's drift now, and one site's signals over time.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { badge, byId, count, figure, given, html, redraw, table } from "./dom.js";

const SIGNALS = { acquisition: "Acquisition", features: "Features", anomaly_rate: "Anomaly rate" };
const MEANINGS = {
  acquisition: "Stain, scanner or focus has changed, and scores may not be trustworthy.",
  features: "The tissue is unlike what the model was calibrated on.",
  anomaly_rate: "More is flagged than normal tissue explains. Real tumour does that too.",
};
const URGENCY = ["drift", "unavailable", "elevated", "stable", "warming_up"];

let reports = [];
let chosen = null;

export async function refreshDrift() {
  const { sites } = await get("v1/drift");
  reports = sites.toSorted((a, b) => URGENCY.indexOf(a.state) - URGENCY.indexOf(b.state));
  await choose(chosen);
}

async function choose(site) {
  const report = reports.find((report) => report.site === site) ?? reports[0];
  chosen = report?.site;
  redraw(byId("drift-sites"), { reports, chosen }, overview);
  if (!report) return redraw(byId("drift-history"), null, () => null);
  const { points, failure } = await get(`v1/drift/${encodeURIComponent(chosen)}/history`).catch(
    (error) => ({ points: [], failure: `Its history cannot be read. ${error.message}` }),
  );
  if (report.site === chosen) redraw(byId("drift-history"), { report, points, failure }, history);
}

function overview({ reports, chosen }) {
  if (!reports.length) return html("p", { class: "empty" }, "No site has sent patches yet.");
  const rows = reports.map(({ site, ...report }) => [
    html(
      "button",
      {
        id: `site-${encodeURIComponent(site)}`,
        class: "link",
        "aria-pressed": site === chosen,
        click: () => choose(site),
      },
      given(site),
    ),
    badge(report.state),
    ...Object.keys(SIGNALS).map((name) => reading(report, name)),
    count(report.slides),
    count(report.patches),
  ]);
  return [
    table("Sites", ["Site", "State", ...Object.values(SIGNALS), "Slides", "Patches"], rows),
    html(
      "p",
      { class: "quiet" },
      "Each signal is its value / its threshold, over the last slides.",
    ),
  ];
}

function reading({ signals, causes }, name) {
  if (!signals[name]) return "–";
  const text = `${figure(signals[name].value)} / ${figure(signals[name].threshold)}`;
  return causes.includes(name) ? html("span", { class: "over" }, `▲ ${text}`) : text;
}

function history({ report, points, failure }) {
  const charts = Object.entries(SIGNALS).flatMap(([name, title]) => {
    const series = points
      .filter((point) => point.signals[name])
      .map((point) => ({ time: new Date(point.time), ...point.signals[name] }));
    return series.length ? chart(title, series) : [];
  });
  return [
    html("h3", {}, given(report.site), " over time"),
    ...report.causes.map((name) => explanation(report, name)),
    charts.length
      ? html("div", { class: "charts" }, charts)
      : html("p", { class: "empty" }, failure ?? "No history yet."),
    report.basis === "patches" &&
      html("p", { class: "quiet" }, "Not judged by slide, so no false-alarm rate is promised."),
  ];
}

function explanation({ state, signals }, name) {
  const { moved } = signals[name];
  return html(
    "p",
    { class: `notice ${state}` },
    html("strong", {}, `${SIGNALS[name] ?? name}. `),
    MEANINGS[name],
    moved.length > 0 && ` What moved: ${moved.join(", ")}.`,
  );
}
