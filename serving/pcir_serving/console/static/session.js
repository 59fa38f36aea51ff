// Who is using the console, and the address that they are at.

import { get } from "./api.js";

/** The key's `name` and `role`, once the server has said. */
export let caller = null;

export async function identify() {
  caller ??= await get("v1/whoami");
}

export const may = (...roles) =>
  [...roles, "admin"].includes(caller?.role) ||
  (caller?.role === "review" && roles.includes("score"));

/** Splits an address such as #slide/ID?site=a. It holds all that a reload needs. */
export function address() {
  const [path, search] = location.hash.slice(1).split("?");
  const [view, subject] = path.split("/");
  return { view, subject, options: Object.fromEntries(new URLSearchParams(search)) };
}

/** What the browser keeps from one day to the next. It is never a name or a picture. */
export const remembered = (name, storage = localStorage) => ({
  get: () => JSON.parse(storage.getItem(`pcir-${name}-${caller.name}`)),
  set: (value) => storage.setItem(`pcir-${name}-${caller.name}`, JSON.stringify(value)),
});
