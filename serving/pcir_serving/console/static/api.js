// Calls to the server. Paths are relative, so that the console also works under a proxy's prefix.

const KEY = "pcir-api-key";

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail ?? `The server answered with status ${status}.`);
    this.status = status;
  }
}

export const get = async (path) => json(await call("GET", path));

export const post = async (path, body, onProgress) =>
  json(await call("POST", path, body, onProgress));

/** The answer's body, as a Blob. XMLHttpRequest, because fetch cannot report an upload's progress. */
export async function call(method, path, body, onProgress) {
  const request = new XMLHttpRequest();
  request.open(method, path);
  request.responseType = "blob";
  if (key.get()) request.setRequestHeader("Authorization", `Bearer ${key.get()}`);
  if (method === "GET" && !path.endsWith("/results")) request.timeout = 30_000;
  if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
  await new Promise((resolve) => {
    request.onloadend = resolve;
    request.send(body);
  });
  if (!request.status) throw new Error("The server did not answer, or broke the connection off.");
  if (request.status < 300) return request.response;
  const problem = await json(request.response).catch(() => ({})); // A proxy's errors are not JSON.
  throw new Refusal(request.status, problem.detail);
}

/** A query string, without the parameters that are blank. */
export const query = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter(([, value]) => value.trim()));

const json = async (blob) => JSON.parse(await blob.text());
