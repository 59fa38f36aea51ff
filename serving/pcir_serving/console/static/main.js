// Shows the view that the address names, keeps it fresh, and asks for a key when the server does.

import { get, key } from "./api.js";
import { byId } from "./dom.js";
import { refreshDrift } from "./drift.js";
import { refreshJobs } from "./jobs.js";
import { showModel } from "./model.js";
import "./score.js";

const REFRESH_MS = 2000;
const VIEWS = { score: null, drift: refreshDrift, jobs: refreshJobs, model: null };

let timer;

function currentView() {
  const name = location.hash.slice(1);
  return Object.hasOwn(VIEWS, name) ? name : "score";
}

function show(view) {
  byId("key-form").hidden = view !== null;
  byId("forget-key").hidden = !key.get();
  for (const name of Object.keys(VIEWS)) {
    byId(`${name}-view`).hidden = name !== view;
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = name === view ? "page" : null;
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
      show(currentView());
      await VIEWS[currentView()]?.();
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
byId("forget-key").addEventListener("click", () => {
  key.forget();
  location.reload(); // Which also clears all that the key showed.
});
addEventListener("hashchange", () => {
  if (byId("key-form").hidden) show(currentView());
  refresh();
});
refresh();
