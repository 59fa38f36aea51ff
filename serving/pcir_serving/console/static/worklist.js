// The lab's worklist: what remains to be reviewed, and a page of slides, the most suspicious first.

import { get, query } from "./api.js";
import { byId, count, counted, figure, given, html, moment, notice, offer } from "./dom.js";
import { percent, quiet, redraw, reporting } from "./dom.js";
import { onKeys } from "./keys.js";
import { plain } from "./messages.js";
import { served } from "./model.js";
import { address, remembered } from "./session.js";
import { diagnosis, page, signature, slideLink, slideUrl } from "./slides.js";
import { slideVerdict, title } from "./slides.js";
import { driftAlarms, inDrift, uncalibrated } from "./verdicts.js";

const STATES = { unreviewed: "To review", drawn: "Random draw", reviewed: "Reviewed", all: "All" };
const FIELDS = ["site", "since", "until", "find"];
const HEADINGS = "Case and slide,Site,Verdict,Score,Tiles flagged,Largest region,Scored,Review";
const NOTHING = {
  unreviewed: "Nothing is waiting for review.",
  drawn: "No drawn slide is waiting.",
  reviewed: "Nothing has been reviewed.",
  all: "No slides.",
};

/** The slide that was last open, with the filters that led to it. */
export const place = remembered("place");

let waiting = [];

export const worklistLink = (filters) => `#worklist?${query(filters)}`;

/** Counts the unreviewed slides that `matches`, or only their `drawn` ones. */
export const remaining = (matches = () => true, field = "slides") =>
  waiting.filter(matches).reduce((sum, group) => sum + group[field], 0);

export async function refreshBacklog() {
  ({ waiting } = await get("v1/worklist/backlog"));
  byId("waiting-count").textContent = remaining() ? count(remaining()) : "";
}

export async function refreshWorklist() {
  const asked = location.hash;
  const { after, ...filters } = address().options;
  const [found, alarms] = await Promise.all([page({ ...filters, after }), driftAlarms()]);
  if (location.hash !== asked) return;
  const sites = [...new Set(found.slides.map(({ site }) => site))];
  showFilters(filters, [...sites, ...waiting.map(({ site }) => site)]);
  redraw(byId("backlog"), [waiting, filters.site], () => backlog(filters.site));
  byId("continue").hidden = !remaining();

  const current = found.slides.filter(({ revision }) => revision === served.revision);
  const reasons = [...new Set(current.map((slide) => slide.verdict_message).filter(Boolean))];
  const unknown = sites.filter((site) => !Object.hasOwn(served.sites, site));
  redraw(byId("worklist-warnings"), [sites, unknown, alarms], () => [
    sites.map((site) => inDrift(site, alarms)),
    unknown.map(uncalibrated),
  ]);
  redraw(byId("worklist"), [found, filters, after, served.revision], () =>
    found.slides.length
      ? [slides(found.slides, filters), paging(found, filters, after), legend(reasons)]
      : empty(filters),
  );
}

function showFilters(filters, sites) {
  const state = filters.state ?? "unreviewed";
  const hasDraw = state === "drawn" || remaining(undefined, "drawn") > 0;
  redraw(byId("worklist-states"), [filters, hasDraw], () =>
    Object.entries(STATES)
      .filter(([name]) => name !== "drawn" || hasDraw)
      .map(([name, text]) => {
        const href = worklistLink({ ...filters, state: name });
        return html("a", { id: `state-${name}`, href, "aria-current": name === state }, text);
      }),
  );
  const names = new Set([...sites, ...Object.keys(served.sites), filters.site].filter(Boolean));
  offer(byId("worklist-site"), [["", "All sites"], ...[...names].sort().map((s) => [s, s])]);
  for (const name of FIELDS) {
    const field = byId(`worklist-${name}`);
    if (field !== document.activeElement) field.value = filters[name] ?? "";
  }
  byId("worklist-job").hidden = !filters.job;
  byId("worklist-job").href = worklistLink({ ...filters, job: "" });
}

function backlog(site) {
  const here = (group) => !site || group.site === site;
  const withVerdict = (verdict) => remaining((group) => here(group) && group.verdict === verdict);
  const [flagged, unusable] = ["flagged", "unusable"].map(withVerdict);
  const oldest = Math.min(...waiting.filter(here).map((group) => Date.parse(group.oldest)));
  const parts = [
    flagged && `${count(flagged)} flagged`,
    unusable && `${count(unusable)} that the model could not judge`,
    remaining(here) && `the oldest from ${moment(oldest)}`,
  ];
  return [
    html("h2", { id: "worklist-title" }, `${counted(remaining(here), "slide")} to review`),
    quiet(parts.filter(Boolean).join(" · ")),
  ];
}

/** Scores of two revisions do not compare, so each has its own part of the table. */
function slides(rows, filters) {
  const headings = HEADINGS.split(",").map((text) => html("th", { scope: "col" }, text));
  const groups = [...Map.groupBy(rows, (slide) => slide.revision)];
  const bodies = groups.map(([revision, group]) => {
    const which = revision === served.revision ? "the model in service" : "another model";
    const text = `Scored by ${which} (${revision}), and ranked only among themselves`;
    const isPlain = groups.length === 1 && revision === served.revision;
    const caption = html("th", { scope: "rowgroup", colspan: headings.length }, text);
    const lines = group.map((slide) => line(slide, filters));
    return html("tbody", {}, !isPlain && html("tr", { class: "group" }, caption), lines);
  });
  const table = html("table", {}, html("thead", {}, html("tr", {}, headings)), bodies);
  return html("div", { class: "scroll", role: "group", "aria-label": "Slides" }, table);
}

function line(slide, filters) {
  const { review, quality } = slide;
  const isJudged = slide.slide_score !== null; // An unusable slide may be flagged all over.
  const link = { id: `row-${slide.id}`, href: slideLink(slide, filters), title: slide.path };
  const cells = [
    given(slide.site),
    [slideVerdict(slide), quality === "warning" && html("span", { class: "badge warn" }, "scan")],
    html("strong", {}, figure(slide.slide_score)),
    isJudged ? percent(slide.flagged_share) : "–",
    isJudged && slide.regions ? `${figure(slide.largest_region_mm)} mm` : "–",
    moment(slide.scored_at),
    review ? [diagnosis(review), quiet(signature(review)), quiet(given(review.note))] : "–",
  ];
  const name = html("a", link, title(slide));
  return html(
    "tr",
    { click: (event) => event.target.closest("a") || !getSelection().isCollapsed || name.click() },
    html("th", { scope: "row" }, name, slide.message && quiet(plain(slide.message))),
    cells.map((cell) => html("td", {}, cell)),
  );
}

function paging({ next }, filters, after) {
  const to = (text, after) =>
    html("a", { class: "button", href: worklistLink({ ...filters, after }) }, text);
  return html(
    "p",
    { class: "actions" },
    after && to("First page", ""),
    next && to("Next page", next),
  );
}

const legend = (reasons) => [
  quiet(
    `A slide is flagged if its score is one that at most ${percent(served.false_alarm_rate)} of its ` +
      "site's normal slides reach. The score is higher for a cluster of odd tiles than for " +
      "scattered ones, and some tiles are flagged on every slide.",
  ),
  reasons.map((reason) => notice("", plain(reason))),
];

function empty({ state = "unreviewed", ...others }) {
  const isFiltered = Object.values(others).some(Boolean);
  const link = html("a", { href: "#jobs" }, "Add slides");
  return html(
    "p",
    { class: "empty" },
    isFiltered ? "No slide matches." : [NOTHING[state], " ", link],
  );
}

/** Opens the slide that was left unreviewed, or else the most suspicious that waits. */
async function carryOn() {
  const { after, state, ...shown } = address().options;
  const filters = state === "drawn" ? { ...shown, state } : shown;
  const last = Object.values(filters).some(Boolean) ? null : place.get();
  const slide = last && (await get(slideUrl(last)).catch(() => null));
  if (slide && !slide.review) return (location.hash = slideLink(slide, last.filters));
  const [first] = (await page({ ...filters, limit: 1 })).slides;
  if (!first) throw new Error("No slide that matches is waiting for review.");
  location.hash = slideLink(first, filters);
}

function moveFocus(step) {
  const links = [...document.querySelectorAll("#worklist tbody a")];
  links[Math.max(0, links.indexOf(document.activeElement) + step)]?.focus();
}

for (const name of FIELDS) {
  byId(`worklist-${name}`).addEventListener("input", ({ target }) => {
    location.replace(worklistLink({ ...address().options, after: "", [name]: target.value }));
  });
}
byId("worklist-find").addEventListener("keydown", ({ key }) => key === "Enter" && moveFocus(1));
byId("continue").addEventListener("click", () => reporting(carryOn));

const MOVES = { j: 1, ArrowDown: 1, k: -1, ArrowUp: -1 };
onKeys(
  "worklist",
  {
    ...Object.fromEntries(Object.entries(MOVES).map(([key, step]) => [key, () => moveFocus(step)])),
    Enter: carryOn,
    "/": () => byId("worklist-find").focus(),
  },
  Object.keys(MOVES),
);
