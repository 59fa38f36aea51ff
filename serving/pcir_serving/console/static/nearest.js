// Shows a flagged patch beside the training patches that the model finds most like it.

import { post } from "./api.js";
import { button, byId, figure, fill, given, html } from "./dom.js";
import { picture } from "./heat.js";
import { served } from "./model.js";

/** Gives null if the bundle keeps no patches. `read` gives the patch as a Blob, and as an image. */
export const nearestButton = (read) =>
  Object.hasOwn(served.files, "neighbours.safetensors")
    ? button("Compare with training patches", () => read().then(show), { class: "link" })
    : null;

async function show([blob, image]) {
  const figures = [captioned(image, "The flagged patch")];
  for (const { site, distance, jpeg } of await post("v1/preview/nearest", blob)) {
    const bytes = Uint8Array.from(atob(jpeg), (character) => character.charCodeAt(0));
    const caption = [given(site), `, distance ${figure(distance)}`];
    figures.push(captioned(await createImageBitmap(new Blob([bytes])), caption));
  }
  fill(byId("nearest-patches"), figures);
  byId("nearest").showModal();
}

const captioned = (image, caption) =>
  html("figure", {}, picture(image, "Tissue"), html("figcaption", { class: "quiet" }, caption));

byId("close-nearest").addEventListener("click", () => byId("nearest").close());
