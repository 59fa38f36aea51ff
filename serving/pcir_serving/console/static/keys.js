// Single-key shortcuts, each for one view.

import { byId, html, reporting } from "./dom.js";

/** Runs `actions[key]` while a view is shown. A held key acts once, unless it is in `repeats`. */
export function onKeys(view, actions, repeats = []) {
  addEventListener("keydown", (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const isTyping = event.target.matches("input:not([type=checkbox]), select, textarea");
    const isTaken = event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented;
    const isCovered = byId(`${view}-view`).hidden || document.querySelector("dialog[open]");
    if (isTyping || isTaken || isCovered || !Object.hasOwn(actions, key)) return;
    if (key === "Enter" && event.target.matches("a, button, summary")) return;
    event.preventDefault();
    if (!event.repeat || repeats.includes(key)) reporting(() => actions[key](event));
  });
}

/** Shows a key beside a button's name, without becoming part of that name. */
export const hint = (key) => html("kbd", { "aria-hidden": true }, key);
