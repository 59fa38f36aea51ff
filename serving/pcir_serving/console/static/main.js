// Shows the view that the address names, keeps it fresh, and asks for a key when the server does.

import { get, key } from "./api.js";
import { byId, fill, given, showError } from "./dom.js";
import { refreshDrift } from "./drift.js";
import { refreshJobs } from "./jobs.js";
import { onKeys } from "./keys.js";
import { refreshShadow, showModel } from "./model.js";
import { refreshReview } from "./review.js";
import "./score.js";
import { address, caller, identify, may } from "./session.js";
import { refreshSlide } from "./slide.js";
import { refreshBacklog, refreshWorklist } from "./worklist.js";

const REFRESH_MS = 2000;
// What refreshes each view, given the subject of its address, and then the roles that may see it.
const VIEWS = {
  worklist: [refreshWorklist, "score"],
  slide: [refreshSlide, "score"],
  jobs: [refreshJobs, "score"],
  score: [null, "score"],
  review: [refreshReview, "review"],
  drift: [refreshDrift, "review", "monitor"],
  model: [refreshShadow, "score", "monitor"],
};

let timer;

const maySee = (view) => Object.hasOwn(VIEWS, view) && may(...VIEWS[view].slice(1));

const currentView = () => [address().view, ...Object.keys(VIEWS)].find(maySee);

function show(view) {
  byId("key-form").hidden = view !== null;
  byId("forget-key").hidden = !key.get();
  document.body.dataset.view = view;
  for (const name of Object.keys(VIEWS)) byId(`${name}-view`).hidden = name !== view;
  const tab = view === "slide" ? "#worklist" : `#${view}`;
  for (const link of document.querySelectorAll("nav a")) {
    link.hidden = view === null || !maySee(link.hash.slice(1));
    link.ariaCurrent = link.hash === tab ? "page" : null;
  }
}

function askForKey() {
  if (caller && key.get()) return forgetKey(); // It was withdrawn while the page was open.
  byId("key-error").textContent = key.get() ? "The server refused that key." : "";
  key.forget();
  show(null);
  byId("key").focus();
}

function forgetKey() {
  sessionStorage.clear();
  location.reload(); // Which also clears all that the key showed.
}

async function refresh() {
  clearTimeout(timer);
  let outage = "";
  try {
    if (!document.hidden) {
      await identify();
      fill(byId("caller"), caller.has_key && [given(caller.name), ` (${caller.role})`]);
      showModel(await get("v1/model")); // Each time, as the server can be given another model.
      show(currentView());
      if (may("score")) await refreshBacklog().catch(() => {}); // Scoring needs no state.
      await VIEWS[currentView()][0]?.(address().subject);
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

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  event.target.reset();
  refresh();
});
byId("forget-key").addEventListener("click", forgetKey);
byId("dismiss").addEventListener("click", () => showError(""));
byId("show-keys").addEventListener("click", () => byId("keys").showModal());
byId("close-keys").addEventListener("click", () => byId("keys").close());
for (const view of ["worklist", "slide"]) onKeys(view, { "?": () => byId("keys").showModal() });
addEventListener("hashchange", () => {
  showError("");
  if (address().view !== "drift") scrollTo(0, 0); // There, the address only chooses a site.
  if (caller && byId("key-form").hidden) show(currentView());
  refresh();
});
refresh();
