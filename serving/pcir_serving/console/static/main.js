// Shows the view that the address names, keeps it fresh, and asks for a key when the server does.

import { get, key } from "./api.js";
import { byId, showError } from "./dom.js";
import { refreshDrift } from "./drift.js";
import { refreshJobs } from "./jobs.js";
import { refreshShadow, showModel } from "./model.js";
import { refreshReview } from "./review.js";
import "./score.js";
import { refreshSlide } from "./slide.js";
import { slideJobs } from "./slides.js";
import { refreshWorklist } from "./worklist.js";

const REFRESH_MS = 2000;
// Each is given the rest of the address, as in #slide/JOB/INDEX.
const VIEWS = {
  worklist: refreshWorklist,
  slide: refreshSlide,
  score: null,
  jobs: refreshJobs,
  review: refreshReview,
  drift: refreshDrift,
  model: refreshShadow,
};

let timer;
let home; // The view of an address that names none.

function route() {
  const [name, ...rest] = location.hash.slice(1).split("/");
  return Object.hasOwn(VIEWS, name) ? [name, ...rest] : [home ?? "score"];
}

function show(view) {
  byId("key-form").hidden = view !== null;
  byId("forget-key").hidden = !key.get();
  for (const name of Object.keys(VIEWS)) byId(`${name}-view`).hidden = name !== view;
  const tab = view === "slide" ? "#worklist" : `#${view}`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === tab ? "page" : null;
  }
}

function askForKey() {
  byId("key-error").textContent = key.get() ? "The server refused that key." : "";
  key.forget();
  show(null);
  byId("key").focus();
}

async function refresh() {
  clearTimeout(timer);
  let outage = "";
  try {
    if (!document.hidden) {
      showModel(await get("v1/model")); // Each time, as the server can be given another model.
      home ??= (await slideJobs().catch(() => [])).length ? "worklist" : "score";
      const [view, ...rest] = route();
      show(view);
      await VIEWS[view]?.(...rest);
    }
  } catch (error) {
    if (error.status === 401) return askForKey();
    outage = `What is shown may be out of date. ${error.message}`;
  } finally {
    // A screen reader would announce the same text again.
    if (byId("outage").textContent !== outage) byId("outage").textContent = outage;
    byId("outage").hidden = !outage;
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
}

for (const field of document.querySelectorAll(".kept")) {
  field.value = sessionStorage.getItem(`pcir-${field.id}`) ?? "";
  field.addEventListener("input", () => sessionStorage.setItem(`pcir-${field.id}`, field.value));
}
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  event.target.reset();
  refresh();
});
byId("forget-key").addEventListener("click", () => {
  sessionStorage.clear();
  location.reload(); // Which also clears all that the key showed.
});
byId("dismiss").addEventListener("click", () => showError(""));
addEventListener("hashchange", () => {
  showError("");
  if (route()[0] !== "drift") scrollTo(0, 0); // There, the address only chooses a site.
  if (byId("key-form").hidden) show(route()[0]);
  refresh();
});
refresh();
