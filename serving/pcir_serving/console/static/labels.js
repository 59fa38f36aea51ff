// A reviewer's labels for patches and tiles. A `patch` has the other fields of POST /v1/feedback.

import { call, get, jsonBody, post, query } from "./api.js";
import { button, html } from "./dom.js";
import { hint } from "./keys.js";
import { may } from "./session.js";

const labels = new Map(); // Those that the server has, as {id, label}, by `identity`.

/** Fetches the labels that a slide's tiles have been given. */
export async function loadLabels({ site, revision, slide }) {
  if (!may("review")) return;
  for (const stored of await get(`v1/feedback/labels?${query({ site, revision, slide })}`)) {
    labels.set(identity(stored), stored);
  }
}

export const labelOf = (patch) => labels.get(identity(patch))?.label;

/** Sends a label, or withdraws the patch's with null. Gives the label's id. */
export async function setLabel(patch, label, id = labels.get(identity(patch))?.id) {
  if (label === null) {
    await call("DELETE", `v1/feedback/${id}`);
    labels.delete(identity(patch));
    return null;
  }
  const { ids } = await post("v1/feedback", jsonBody({ labels: [{ ...patch, label }] }));
  labels.set(identity(patch), { id: ids[0], label });
  return ids[0];
}

/** Makes buttons that show `current()`, and call `choose` with true, false or, to remove, null. */
export function labelButtons(current, choose, keys = []) {
  if (!may("review")) return null;
  const choices = [
    ["Lesion", true],
    ["No lesion", false],
    ["Remove", null],
  ];
  const buttons = choices.map(([text, label], index) =>
    button([text, keys[index] && hint(keys[index])], () => choose(label).then(mark)),
  );
  function mark() {
    buttons[0].ariaPressed = current() === true;
    buttons[1].ariaPressed = current() === false;
    buttons[2].disabled = typeof current() !== "boolean";
  }
  mark();
  return html("div", { class: "labels", role: "group", "aria-label": "Your label" }, buttons);
}

const identity = ({ revision, site, slide, path, image_id }) =>
  JSON.stringify([revision, site, slide || "", path, image_id ?? ""]);
