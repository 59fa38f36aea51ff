// Every site's drift now, and for one site what moved, since when, and what to do.

import { call, get, query } from "./api.js";
import { chart } from "./chart.js";
import { badge, button, byId, confirmed, count, figure, given, html, moment } from "./dom.js";
import { fill, notice, percent, quiet, redraw, reporting, table, tone } from "./dom.js";
import { served } from "./model.js";
import { may } from "./session.js";
import { inWords } from "./verdicts.js";

const SIGNALS = {
  acquisition: "Stain and focus",
  features: "Tissue",
  slide: "Worst slide",
  background: "Background",
  anomaly_rate: "Flagged share",
};
const URGENCY = ["drift", "unavailable", "elevated", "stable", "warming_up"];
const ISO_TIME = /\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)/g;

let chosen = null;

const formatOf = (signal) => (signal === "anomaly_rate" ? percent : figure);

const siteUrl = (site) => `v1/drift/${encodeURIComponent(site)}`;

/** `linked` is a site's name as an address has it. */
export async function refreshDrift(linked) {
  const { sites } = await get("v1/drift");
  const reports = sites.toSorted((a, b) => URGENCY.indexOf(a.state) - URGENCY.indexOf(b.state));
  const report =
    reports.find(({ site }) => encodeURIComponent(site) === linked) ??
    reports.find(({ site }) => site === chosen) ??
    reports[0];
  if (chosen !== report?.site) fill(byId("lookup"));
  chosen = report?.site;
  redraw(byId("drift-sites"), { reports, chosen, previous: served.previous }, overview);
  if (!report) return redraw(byId("drift-history"), null, () => null);
  const { points, failure } = await get(`${siteUrl(chosen)}/history`).catch((error) => ({
    points: [],
    failure: `Its history cannot be read. ${error.message}`,
  }));
  if (report.site === chosen) redraw(byId("drift-history"), { report, points, failure }, details);
}

function overview({ reports, chosen, previous }) {
  const afresh =
    previous &&
    notice(
      "",
      "The model has been changed. Drift is judged afresh for each model, so a site shows here " +
        "once it has sent something to this one. A rollback brings the earlier figures back.",
    );
  if (!reports.length) {
    return afresh ?? html("p", { class: "empty" }, "No site has sent anything to this model yet.");
  }
  const rows = reports.map(({ site, ...report }) => [
    button(given(site), () => (location.hash = `drift/${encodeURIComponent(site)}`), {
      id: `site-${encodeURIComponent(site)}`,
      class: "link",
      "aria-pressed": site === chosen,
    }),
    badge(report.state),
    moment(report.since),
    ...Object.keys(SIGNALS).map((name) => reading(report.signals[name], formatOf(name))),
    count(report.slides),
    count(report.patches),
  ]);
  return [
    table(
      "Sites",
      ["Site", "State", "Since", ...Object.values(SIGNALS), "Slides", "Patches"],
      rows,
    ),
    quiet("Each signal is its value / its alarm level, over the site's last slides."),
    afresh,
  ];
}

function reading(signal, format) {
  if (!signal) return "–";
  const text = `${format(signal.value)} / ${format(signal.threshold)}`;
  return signal.value > signal.threshold ? html("span", { class: "over" }, `▲ ${text}`) : text;
}

function details({ report, points, failure }) {
  const { site, state, message } = report;
  const charts = Object.entries(SIGNALS)
    .filter(([name]) => points.some((point) => point.signals[name]))
    .map(([name, title]) =>
      chart(
        title,
        formatOf(name),
        points.map(({ time, event, signals }) => ({
          time: new Date(time),
          event,
          ...signals[name],
        })),
      ),
    );
  return [
    html(
      "div",
      { class: "spread" },
      html("h3", {}, given(site), " over time"),
      may() && button("Reset its window", () => reset(site), { id: "reset-drift" }),
    ),
    message &&
      notice(
        tone(state),
        message.replace(ISO_TIME, (time) => moment(time)),
      ),
    report.resembles &&
      quiet("This traffic looks most like that of ", given(report.resembles), "."),
    report.bad_slides.length > 0 && slideTable("Slides behind the alarm", report.bad_slides),
    charts.length
      ? html("div", { class: "charts" }, charts)
      : html("p", { class: "empty" }, failure ?? "No history yet."),
    report.basis === "patches" &&
      quiet("Not judged by slide, so no rate of false alarms is promised."),
  ];
}

function slideTable(label, slides) {
  const rows = slides.map((slide) => [
    [
      given(slide.slide ?? (slide.hash ? `#${slide.hash}` : "Patches without an id")),
      quiet(slide.message ?? inWords(slide.changes)),
    ],
    badge(slide.quality === "ok" && slide.site_in_drift ? "site_in_drift" : slide.quality),
    moment(slide.first_seen),
    count(slide.patches + slide.background),
  ]);
  return [
    table(label, ["Slide, and what moved", "Quality", "Arrived", "Patches"], rows),
    slides.some((slide) => slide.hash && !slide.slide) &&
      quiet("This server does not keep these slides' ids. If you know one, look it up below."),
  ];
}

async function reset(site) {
  const question = [
    "Forget the last slides of ",
    given(site),
    "? Do this once the cause is fixed.",
  ];
  if (!(await confirmed(question, "Reset"))) return;
  await call("DELETE", siteUrl(site));
  await refreshDrift();
}

async function lookUp(slide) {
  const { slides } = await get(`v1/slides?${query({ site: chosen ?? "", slide })}`);
  const named = slides.map((found) => ({ ...found, slide }));
  fill(byId("lookup"), named.length ? slideTable("Found", named) : quiet("No slide has that id."));
}

byId("lookup-form").addEventListener("submit", (event) => {
  event.preventDefault();
  reporting(() => lookUp(byId("lookup-slide").value));
});
