// Follows, cancels, downloads and deletes jobs.

import { call, get } from "./api.js";
import { badge, button, byId, confirmed, count, counted, fill, given, html } from "./dom.js";
import { moment, notice, quiet, redraw, save, table, tone } from "./dom.js";
import { plain } from "./messages.js";
import { caller, may } from "./session.js";
import { isActive } from "./upload.js";
import { worklistLink } from "./worklist.js";

const cards = new Map();

export async function refreshJobs() {
  const { jobs, keep_pixels_hours: hours } = await get("v1/jobs");
  byId("pixels-kept").textContent = hours
    ? `This server keeps an uploaded slide for ${counted(hours, "hour")}, for review.`
    : "This server deletes an uploaded slide once it is scored, so only its heat map can be seen.";
  byId("no-jobs").hidden = jobs.length > 0;
  redraw(
    byId("job-list"),
    jobs.map((job) => job.id),
    (ids) => {
      for (const id of cards.keys()) if (!ids.includes(id)) cards.delete(id);
      for (const id of ids) if (!cards.has(id)) cards.set(id, html("li", { class: "card" }));
      return ids.map((id) => cards.get(id));
    },
  );
  for (const { done, total, ...job } of jobs) {
    // Progress is drawn apart, or a button would be replaced between its press and release.
    const card = cards.get(job.id);
    redraw(card, job, describe);
    fill(card.querySelector(".progress"), progress(job, done, total));
  }
}

const saveResults = async (id) =>
  save(await call("GET", `v1/jobs/${id}/results`), `pcir-${id}.csv`);

function progress(job, done, total) {
  if (!total) return null;
  const all = job.kind === "slides" ? counted(total, "slide") : counted(total, "patch", "patches");
  return [
    `${count(done)} of ${all} `,
    isActive(job) && html("progress", { value: done, max: total, "aria-label": "Scored" }),
  ];
}

function describe(job) {
  const action = (name, act) =>
    button(name, () => act(job).then(refreshJobs), { id: `${name}-${job.id}` });
  const skipped = Object.entries(job.skipped).map(([why, number]) => `${why} (${count(number)})`);
  const hasSlides = job.state === "done" && job.kind === "slides";
  const slides = worklistLink({ state: "all", job: job.id });
  const mayCancel = may() || job.owner === caller.name;
  return [
    html(
      "div",
      { class: "spread" },
      html("span", {}, badge(job.state), " ", html("strong", {}, given(job.name ?? "Upload"))),
      html("span", { class: "progress" }),
      hasSlides && html("a", { class: "button", href: slides }, "Show its slides"),
      job.state === "done" && action("Download", ({ id }) => saveResults(id)),
      isActive(job) ? mayCancel && action("Cancel", cancel) : may() && action("Delete", purge),
    ),
    quiet(`${moment(job.created)} · revision ${job.revision ?? "unknown"} · job ${job.id}`),
    job.description && quiet(given(job.description), "."),
    skipped.length > 0 && notice("warn", `Passed over: ${skipped.join("; ")}.`),
    job.message && notice(tone(job.state), plain(job.message)),
    job.summary && (hasSlides ? slidesSummary(job) : patchesSummary(job.summary)),
  ];
}

function patchesSummary({ sites }) {
  const rows = Object.entries(sites).map(([name, site]) => [
    given(name),
    ...[site.ok, site.flagged, site.background, site.rejected, site.resized].map(count),
    site.calibrated ? "yes" : "no",
    badge(site.drift.state),
  ]);
  const headings = "Site Tissue Flagged Background Rejected Resized Calibrated Drift".split(" ");
  const reports = Object.values(sites).map((site) => site.drift);
  return [table("Summary", headings, rows), driftCauses(reports)];
}

function slidesSummary({ summary, pixels_kept_until: until }) {
  const qualities = Object.entries(summary.quality).map(([quality, number]) =>
    html("span", {}, `${counted(number, "slide")} `, badge(quality)),
  );
  return [
    html("p", { class: "actions" }, "Quality:", qualities),
    until &&
      quiet(
        `The upload ${new Date(until) > Date.now() ? "will be" : "was"} deleted on ${moment(until)}.`,
      ),
    driftCauses(Object.values(summary.drift)),
  ];
}

const driftCauses = (reports) =>
  reports
    .filter(({ state }) => state === "drift")
    .slice(0, 5)
    .map(({ site, message, causes }) =>
      notice(
        "bad",
        html("strong", {}, "Drift at ", given(site), ". "),
        message ?? causes.join(", "),
      ),
    );

const cancel = (job) => call("DELETE", `v1/jobs/${job.id}`);

async function purge(job) {
  const question = [
    "Delete ",
    given(job.name ?? "this job"),
    " and its upload, for everyone? Its slides stay in the worklist.",
  ];
  if (await confirmed(question, "Delete")) await call("DELETE", `v1/jobs/${job.id}?purge=true`);
}
