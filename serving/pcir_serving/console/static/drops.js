// Files and folders that are dropped on the page, each file as [its path within the drop, File].

import { byId, reporting } from "./dom.js";

/**
 * Calls `take(files, passedOver)` for a drop on a view, or a choice in its `input`. Of a folder's
 * files it takes those that match `pattern`, and it stops looking once there are over `limit`.
 */
export function onFiles(view, input, { pattern, limit }, take) {
  input.addEventListener("change", () => {
    const files = [...input.files].map((file) => [file.name, file]);
    input.value = ""; // Choosing the same files again would otherwise do nothing.
    if (files.length) reporting(() => take(files, 0));
  });
  // The whole page takes the drop: on a near miss, the browser would leave it to open the file.
  // If the page shifts under the pointer, `dragenter` is the last event before the drop.
  for (const type of ["dragenter", "dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (byId(`${view}-view`).hidden || !event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      input.closest(".drop").classList.toggle("over", type === "dragover");
      if (type !== "drop") return;
      // The items are gone once this handler has returned.
      const items = [...event.dataTransfer.items].map((i) => [i.webkitGetAsEntry(), i.getAsFile()]);
      reporting(async () => take(...(await gather(items, pattern, limit))));
    });
  }
}

async function gather(items, pattern, limit) {
  const files = [];
  let passedOver = 0;
  async function walk(folder) {
    const reader = folder.createReader();
    const next = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    for (let entries = await next(); entries.length; entries = await next()) {
      for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
        if (files.length > limit) return;
        if (entry.isDirectory) await walk(entry);
        else if (!pattern.test(entry.name)) passedOver += 1;
        else files.push([entry.fullPath.slice(1), await new Promise(entry.file.bind(entry))]);
      }
    }
  }
  for (const [entry, file] of items) {
    if (entry?.isDirectory) await walk(entry);
    else if (file) files.push([file.name, file]);
  }
  return [files, passedOver];
}
