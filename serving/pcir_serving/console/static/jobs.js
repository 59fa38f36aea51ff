// Starts, follows, cancels and downloads batch jobs.

import { call, get, post, query } from "./api.js";
import { badge, byId, count, fill, given, html, moment, redraw, reporting, table } from "./dom.js";

const cards = new Map();

export async function refreshJobs() {
  const { jobs } = await get("v1/jobs");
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

const isActive = (job) => job.state === "queued" || job.state === "running";

function progress(job, done, total) {
  if (!total) return null;
  return [
    `${count(done)} of ${count(total)} patches `,
    isActive(job) && html("progress", { value: done, max: total, "aria-label": "Scored" }),
  ];
}

function describe(job) {
  const button = (name, action) =>
    html("button", { id: `${name}-${job.id}`, click: () => act(() => action(job)) }, name);
  return [
    html(
      "div",
      { class: "spread" },
      html(
        "span",
        {},
        badge(job.state),
        ` ${moment(job.created)} `,
        html("code", { class: "quiet" }, job.id),
      ),
      html("span", { class: "progress" }),
      job.state === "done" && button("Download", download),
      isActive(job) && button("Cancel", cancel),
    ),
    job.message && html("p", { class: job.state === "failed" ? "error" : "quiet" }, job.message),
    job.summary && summary(job.summary),
  ];
}

function summary({ sites }) {
  const rows = Object.entries(sites).map(([name, site]) => [
    given(name),
    ...[site.ok, site.flagged, site.background, site.rejected].map(count),
    site.calibrated ? "yes" : "no",
    badge(site.drift.state),
  ]);
  const headings = ["Site", "Tissue", "Flagged", "Background", "Rejected", "Calibrated", "Drift"];
  return table("Summary", headings, rows);
}

const cancel = (job) => call("DELETE", `v1/jobs/${job.id}`);

/** A plain link could not send the key. */
async function download(job) {
  const href = URL.createObjectURL(await call("GET", `v1/jobs/${job.id}/results`));
  html("a", { href, download: `pcir-${job.id}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function start() {
  const [bar, button] = [byId("upload"), byId("start-job")];
  [bar.value, bar.hidden, button.disabled] = [0, false, true];
  try {
    const path = `v1/jobs?${query({ site: byId("job-site").value })}`;
    await post(path, byId("archive").files[0], (share) => (bar.value = share || 0));
    byId("archive").value = "";
  } finally {
    [bar.hidden, button.disabled] = [true, false];
  }
}

const act = (action) => reporting(byId("job-error"), () => action().then(refreshJobs));

byId("job-form").addEventListener("submit", (event) => {
  event.preventDefault();
  act(start);
});
