// Calls to the server. Paths are relative, so that the console also works under a proxy's prefix.

import { plain } from "./messages.js";

const KEY = "pcir-api-key";
const TIMEOUT_MS = 30_000;

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refusal extends Error {
  constructor(status, { code, detail }) {
    super(plain(detail) ?? `The server answered with status ${status}.`);
    Object.assign(this, { status, code });
  }
}

export const get = async (path) => json(await call("GET", path, { timeout: TIMEOUT_MS }));

export const post = async (path, body, options) =>
  json(await call("POST", path, { body, ...options }));

export const jsonBody = (value) => new Blob([JSON.stringify(value)], { type: "application/json" });

/** Gives the answer's body as a Blob. It uses XMLHttpRequest, as fetch reports no upload progress. */
export async function call(method, path, { body, signal, onProgress, timeout = 0 } = {}) {
  signal?.throwIfAborted();
  const request = new XMLHttpRequest();
  request.open(method, path);
  Object.assign(request, { responseType: "blob", timeout });
  if (key.get()) request.setRequestHeader("Authorization", `Bearer ${key.get()}`);
  if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
  const abort = () => request.abort();
  signal?.addEventListener("abort", abort);
  await new Promise((resolve) => {
    request.onloadend = resolve;
    request.send(body);
  });
  signal?.removeEventListener("abort", abort);
  signal?.throwIfAborted();
  if (!request.status) throw new Error("The server did not answer, or broke the connection off.");
  if (request.status < 300) return request.response;
  const problem = await json(request.response).catch(() => ({})); // A proxy's errors are not JSON.
  throw new Refusal(request.status, problem);
}

/** Makes a query string, without the parameters that are blank. */
export const query = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter(([, value]) => `${value ?? ""}`.trim()));

const json = async (blob) => JSON.parse(await blob.text());
