// Starts, follows, cancels, downloads and deletes batch jobs.

import { call, get, jsonBody, post, query } from "./api.js";
import { badge, button, byId, confirmed, count, counted, fill, given, html } from "./dom.js";
import { moment, notice, quiet, redraw, reporting, save, table, tone } from "./dom.js";

const PART_OF_A_SLIDE = /\.(dcm|mrxs|vms|vmu)$/i;

const cards = new Map();

let upload = new AbortController();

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

export const saveResults = async (id) =>
  save(await call("GET", `v1/jobs/${id}/results`), `pcir-${id}.csv`);

const isActive = (job) => job.state === "queued" || job.state === "running";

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
  return [
    html(
      "div",
      { class: "spread" },
      html("span", {}, badge(job.state), " ", html("strong", {}, given(job.name ?? "Upload"))),
      html("span", { class: "progress" }),
      hasSlides && html("a", { class: "button", href: `#worklist/${job.id}` }, "Open its worklist"),
      job.state === "done" && action("Download", ({ id }) => saveResults(id)),
      isActive(job) ? action("Cancel", cancel) : action("Delete", purge),
    ),
    quiet(`${moment(job.created)} · revision ${job.revision ?? "unknown"} · job ${job.id}`),
    job.description && quiet(given(job.description), "."),
    skipped.length > 0 && notice("warn", `Passed over: ${skipped.join("; ")}.`),
    job.message && notice(tone(job.state), job.message),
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
  const question = ["Delete ", given(job.name ?? "this job"), " and its results, for everyone?"];
  if (await confirmed(question, "Delete")) await call("DELETE", `v1/jobs/${job.id}?purge=true`);
}

/** Starts a job for the path, or one for each file. */
async function start() {
  const [files, path] = [[...byId("archive").files], byId("job-path").value.trim()];
  if (!files.length === !path) throw new Error("Choose files, or else give a path on the server.");
  const part = files.length > 1 && files.find(({ name }) => PART_OF_A_SLIDE.test(name));
  if (part) throw new Error(`${part.name} is part of a slide. Send the slide's files as one zip.`);
  const options = {
    site: byId("job-site").value,
    kind: byId("job-kind").value,
    layout: byId("job-layout").value,
    slide_mpp: byId("job-slide-mpp").value,
    model_mpp: byId("job-model-mpp").value,
  };
  const { signal } = (upload = new AbortController());
  showUploading(true);
  try {
    if (path) await post(`v1/jobs?${query(options)}`, jsonBody({ path }), { signal });
    for (const [index, file] of files.entries()) {
      const onProgress = (share) => (byId("upload").value = (index + (share || 0)) / files.length);
      const parameters = query({ ...options, name: file.name.replace(/\p{Cc}/gu, "").slice(-256) });
      await post(`v1/jobs?${parameters}`, file.slice(), { signal, onProgress }).catch((error) => {
        if (signal.aborted) throw error;
        const unsent = index + 1 < files.length ? " The files after it were not sent." : "";
        throw new Error(`${file.name}: ${error.message}${unsent}`);
      });
    }
    byId("archive").value = byId("job-path").value = "";
  } finally {
    showUploading(false);
  }
  await refreshJobs();
}

function showUploading(isUploading) {
  byId("upload").value = 0;
  byId("upload").hidden = byId("cancel-upload").hidden = !isUploading;
  byId("start-job").disabled = isUploading;
}

byId("cancel-upload").addEventListener("click", () => upload.abort());
byId("job-form").addEventListener("submit", (event) => {
  event.preventDefault();
  reporting(start);
});
