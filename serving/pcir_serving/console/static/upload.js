// Starts jobs: one for a path on the server, or one for each file, as the queue has room.

import { get, jsonBody, post, query } from "./api.js";
import { byId, counted, fill, given, notice, reporting } from "./dom.js";
import { onFiles } from "./drops.js";

const PART_OF_A_SLIDE = /\.(dcm|mrxs|vms|vmu)$/i;
// A scanner leaves these beside its slides. Any other file is sent, for the server to judge.
const NO_COMPANION = /^(?!.*\.(txt|xml|json|geojson|csv|xlsx|ini|log|db|pdf|jpe?g|png)$)/i;
const OPTIONS = ["site", "kind", "layout", "columns", "encoding", "slide_mpp", "model_mpp"];
const MAX_FILES = 2000;
const RETRY_MS = 1500;

let chosen = []; // The files that are still to be sent.
let upload = null;
let tried = null; // The options with which those files were refused.

function choose(files, passedOver) {
  if (upload) throw new Error("Files are still being sent. Wait for them, or cancel.");
  if (files.length > MAX_FILES) throw new Error(`That is over ${MAX_FILES} files. Send a zip.`);
  const part = files.length > 1 && files.find(([name]) => PART_OF_A_SLIDE.test(name));
  if (part) throw new Error(`${part[0]} is part of a slide. Send the slide's files as one zip.`);
  // Options that were left for another try belong to the files that they were tried with.
  if (JSON.stringify(chosenOptions()) === tried) byId("job-form").reset();
  [chosen, tried] = [files, null];
  fill(byId("upload-faults"));
  say(
    files.length === 1 ? given(files[0][0]) : counted(files.length, "file"),
    " chosen.",
    passedOver > 0 && ` ${counted(passedOver, "other file")} passed over.`,
  );
}

const say = (...words) => fill(byId("upload-status"), words);

const chosenOptions = () =>
  Object.fromEntries(OPTIONS.map((name) => [name, byId(`job-${name}`).value]));

async function start() {
  const path = byId("job-path").value.trim();
  if (!chosen.length === !path) throw new Error("Choose files, or else give a path on the server.");
  const options = chosenOptions();
  tried = JSON.stringify(options);
  showUploading(new AbortController());
  try {
    if (path) {
      const parameters = query({ ...options, only_new: byId("job-only-new").checked });
      await post(`v1/jobs?${parameters}`, jsonBody({ path }), { signal: upload.signal });
    } else await sendAll(options);
  } finally {
    showUploading(null);
  }
  // The next slides may be another site's or scanner's, so no setting carries over to them.
  if (chosen.length) return;
  byId("job-form").reset();
  tried = null;
}

/** A file that is refused stops no other, and only such files are sent by another try. */
async function sendAll(options) {
  const files = [...chosen];
  fill(byId("upload-faults"));
  try {
    for (const [index, item] of files.entries()) {
      const [name, file] = item;
      const parameters = query({ ...options, name: name.replace(/\p{Cc}/gu, "").slice(-256) });
      const onProgress = (share) => (byId("upload").value = (index + (share || 0)) / files.length);
      say(`Sending ${index + 1} of ${files.length}. Keep this page open.`);
      try {
        await send(`v1/jobs?${parameters}`, file, { signal: upload.signal, onProgress });
        chosen = chosen.filter((other) => other !== item);
      } catch (error) {
        if (upload.signal.aborted) throw error;
        byId("upload-faults").append(notice("bad", given(name), `: ${error.message}`));
      }
    }
  } finally {
    const sent = `${files.length - chosen.length} of ${counted(files.length, "file")} sent.`;
    say(sent, chosen.length > 0 && " Start job tries the others again.");
  }
}

async function send(url, file, options) {
  for (;;) {
    try {
      return await post(url, file.slice(), options);
    } catch (error) {
      // A full queue answers before the upload ends, which a browser may see as a broken line.
      const mayBeFull = !error.status && !options.signal.aborted && (await hasActiveJobs());
      if (error.status !== 429 && !mayBeFull) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

export const isActive = (job) => job.state === "queued" || job.state === "running";

const hasActiveJobs = async () => (await get("v1/jobs")).jobs.some(isActive);

function showUploading(controller) {
  upload = controller;
  byId("upload").value = 0;
  byId("upload").hidden = byId("cancel-upload").hidden = !upload;
  byId("start-job").disabled = Boolean(upload);
}

onFiles("jobs", byId("archive"), { pattern: NO_COMPANION, limit: MAX_FILES }, choose);
byId("job-path").addEventListener("input", () => {
  if (!upload) [chosen] = [[], say()];
});
byId("cancel-upload").addEventListener("click", () => upload.abort());
byId("job-form").addEventListener("submit", (event) => {
  event.preventDefault();
  reporting(start);
});
addEventListener("beforeunload", (event) => upload && event.preventDefault());
