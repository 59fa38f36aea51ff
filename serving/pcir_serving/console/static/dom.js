// Builds the page from nodes. A string is always text, so a name can never become markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces an element's children, leaving out those that are null or false. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(4).filter((child) => child != null && child !== false));
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  fill(element, ...children);
  return element;
}

/** Shows a name that a user gave, kept from turning the direction of the text around it. */
export const given = (name) => html("bdi", {}, name);

export const words = (code) => code.replaceAll("_", " ");

const TONES = {
  good: ["stable", "done", "beats_baseline"],
  warn: [
    "elevated",
    "unavailable",
    "rejected",
    "unchecked",
    "warning",
    "artefact",
    "site_in_drift",
  ],
  bad: ["drift", "failed", "flagged", "fails_baseline", "unusable"],
  busy: ["running"],
};

export const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "";

export const badge = (state) => html("span", { class: `badge ${tone(state)}` }, words(state));

export const notice = (tone, ...children) => html("p", { class: `notice ${tone}` }, ...children);

export const quiet = (...children) => html("p", { class: "quiet" }, ...children);

export const button = (text, action, attributes) =>
  html("button", { type: "button", click: () => reporting(action), ...attributes }, text);

const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const figure = orDash((value) =>
  value.toLocaleString("en", { maximumSignificantDigits: 3 }),
);

export const count = orDash((value) => value.toLocaleString("en"));

export const percent = orDash((value) =>
  value.toLocaleString("en", { style: "percent", maximumFractionDigits: 1 }),
);

export const moment = orDash((time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" }),
);

export const counted = (number, one, many = `${one}s`) =>
  `${count(number)} ${number === 1 ? one : many}`;

/** Each row's first cell is its heading. A keyboard can scroll a table that is too wide. */
export function table(label, headings, rows) {
  const head = headings.map((heading) =>
    heading instanceof HTMLTableCellElement ? heading : html("th", { scope: "col" }, heading),
  );
  const body = rows.map(([first, ...cells]) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, first),
      cells.map((cell) => html("td", {}, cell)),
    ),
  );
  return html(
    "div",
    { class: "scroll", role: "group", "aria-label": label, tabindex: 0 },
    html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body)),
  );
}

/** Lists names and values, leaving out the values that are null or false. */
export function facts(entries) {
  const pairs = Object.entries(entries)
    .filter(([, value]) => value != null && value !== false)
    .map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  return html("dl", {}, pairs);
}

const drawn = new WeakMap();

/** Draws `data` unless it is there already: polling must not take away a selection or the focus. */
export function redraw(element, data, draw) {
  const signature = JSON.stringify(data);
  if (drawn.get(element) === signature) return;
  drawn.set(element, signature);
  const focused = element.contains(document.activeElement) && document.activeElement.id;
  fill(element, draw(data));
  if (focused) byId(focused)?.focus();
}

/** Gives a select its [value, text] options, and keeps its choice if that is still among them. */
export function offer(select, options) {
  const chosen = select.selectedOptions[0]?.value;
  redraw(select, options, () => options.map(([value, text]) => html("option", { value }, text)));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}

/** Shows an error at the top of the window, wherever the page is scrolled to. "" clears it. */
export function showError(text) {
  byId("error-text").textContent = text;
  byId("error").hidden = !text;
}

/** Runs a user's action, which clears the last one's error, and shows why it failed. */
export async function reporting(action) {
  showError("");
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
}

/** Asks before something that cannot be undone. */
export function confirmed(question, verb) {
  const dialog = byId("confirm");
  fill(byId("confirm-text"), question);
  fill(byId("confirm-yes"), verb);
  byId("confirm-yes").onclick = () => dialog.close("yes");
  byId("confirm-no").onclick = () => dialog.close();
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** Saves a Blob as a file. A plain link to the server could not send the key. */
export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
