// The slides of finished jobs in one table, the most suspicious first until it is sorted otherwise.

import { badge, button, byId, count, counted, figure, given, html, moment } from "./dom.js";
import { notice, offer, percent, quiet, redraw, reporting, table } from "./dom.js";
import { saveResults } from "./jobs.js";
import { served } from "./model.js";
import { entriesOf, slideJobs, slideLink, slideName } from "./slides.js";
import { driftAlarms, inDrift, uncalibrated } from "./verdicts.js";

const MAX_ROWS = 500;
const QUALITIES = ["ok", "warning", "unusable", "failed"];
// For each heading, what it sorts by and whether it starts with the highest.
const COLUMNS = {
  Slide: [slideName, false],
  Patient: [(entry) => entry.patient, false],
  Site: [(entry) => entry.site, false],
  Quality: [(entry) => QUALITIES.indexOf(entry.quality), true],
  "Slide score": [(entry) => entry.slide_score, true],
  p: [(entry) => entry.p_value, false],
  Flagged: [(entry) => entry.flagged_share, true],
  Regions: [(entry) => entry.regions, true],
  "Largest region": [(entry) => entry.largest_region_mm, true],
  Scored: [(entry) => entry.scored, true],
};
const collator = new Intl.Collator(undefined, { numeric: true });

let entries = [];
let order = { column: "Slide score", descending: true };

/** The entries in the order shown, which the slide view steps through. */
export let listed = [];

export async function refreshWorklist(job = "") {
  const [jobs, alarms] = await Promise.all([slideJobs(), driftAlarms()]);
  const chosen = jobs.filter(({ id }) => id === job);
  const names = jobs.map(({ id, name, created }) => [
    id,
    `${name ?? "Upload"}, ${moment(created)}`,
  ]);
  offer(byId("worklist-job"), [["", "All jobs"], ...names]);
  byId("worklist-job").value = chosen.length ? job : "";
  byId("save-worklist").hidden = !chosen.length;
  entries = (await entriesOf(chosen.length ? chosen : jobs)).map(trusted);

  const sites = [...new Set(entries.map((entry) => entry.site))];
  const revisions = new Set(entries.map((entry) => entry.revision)).size;
  redraw(byId("worklist-warnings"), [sites, revisions, alarms, served.revision], () => [
    sites.map((site) => inDrift(site, alarms)),
    sites.filter((site) => !Object.hasOwn(served.sites, site)).map(uncalibrated),
    revisions > 1 &&
      notice("warn", `${revisions} revisions of the model scored these, so compare within a job.`),
  ]);
  draw();
}

/** An unusable slide may be flagged all over, and must not rise to the top by any finding. */
const trusted = (entry) =>
  entry.slide_score === null
    ? { ...entry, flagged_share: null, regions: null, largest_region_mm: null }
    : entry;

function draw() {
  const wanted = byId("worklist-filter").value.trim().toLowerCase();
  const matches = ({ slide, path, patient, site }) =>
    [slide, path, patient, site].some((text) => text?.toLowerCase().includes(wanted));
  listed = entries.filter(matches).toSorted(compare);
  const signature = [order, entries.length, listed.map(slideLink)];
  redraw(byId("worklist"), signature, () => {
    if (!entries.length) {
      const link = html("a", { href: "#jobs" }, "Start a job");
      return html("p", { class: "empty" }, "No slides yet. ", link, " with a slide or a folder.");
    }
    const unscored = listed.filter((entry) => entry.slide_score === null).length;
    const headings = Object.keys(COLUMNS).map(heading);
    return [
      html(
        "p",
        {},
        html("strong", {}, `${counted(listed.length, "slide")}. `),
        unscored > 0 &&
          `${count(unscored)} could not be judged, and must be looked at or scanned again. `,
        listed.length > MAX_ROWS && `The first ${MAX_ROWS} are shown.`,
      ),
      table("Slides", headings, listed.slice(0, MAX_ROWS).map(row)),
      quiet(
        "Quality is that of the scan, and says nothing of disease. The slide score is higher for " +
          "a cluster of odd tiles than for scattered ones. p is its rank among the lesion-free " +
          "calibration slides, so with few of those it cannot be small. Some tiles are flagged " +
          "on every slide.",
      ),
    ];
  });
}

/** Blank values come last, in either direction. */
function compare(one, other) {
  const [a, b] = [one, other].map(COLUMNS[order.column][0]);
  if (a === null || b === null) return (a === null) - (b === null);
  const rising = typeof a === "string" ? collator.compare(a, b) : a - b;
  return order.descending ? -rising : rising;
}

function heading(column, index) {
  const isSorted = column === order.column;
  const direction = order.descending ? "descending" : "ascending";
  function sort() {
    order = { column, descending: isSorted ? !order.descending : COLUMNS[column][1] };
    draw();
  }
  const sorter = button(column, sort, { id: `sort-${index}`, class: "link" });
  return html("th", { scope: "col", "aria-sort": isSorted ? direction : null }, sorter);
}

const row = (entry) => [
  [
    html("a", { href: slideLink(entry), title: entry.path }, given(slideName(entry))),
    entry.message && quiet(entry.message),
  ],
  given(entry.patient ?? "–"),
  given(entry.site),
  badge(entry.quality),
  html("strong", {}, figure(entry.slide_score)),
  figure(entry.p_value),
  percent(entry.flagged_share),
  count(entry.regions),
  entry.regions ? `${figure(entry.largest_region_mm)} mm` : "–",
  moment(entry.scored),
];

byId("worklist-filter").addEventListener("input", draw);
byId("worklist-job").addEventListener("change", ({ target }) => {
  location.hash = `worklist/${target.value}`;
});
byId("save-worklist").addEventListener("click", () =>
  reporting(() => saveResults(byId("worklist-job").value)),
);
