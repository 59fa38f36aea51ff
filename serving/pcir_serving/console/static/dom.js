// Builds the page from nodes. A string is always text, so a name can never become markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces an element's children, leaving out those that are null or false. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child != null && child !== false));
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  fill(element, ...children);
  return element;
}

/** A name that a user gave, kept from turning the direction of the text around it. */
export const given = (name) => html("bdi", {}, name);

export const words = (code) => code.replaceAll("_", " ");

export const badge = (state) => html("span", { class: `badge ${state}` }, words(state));

export const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const count = (value) => value.toLocaleString("en");

export const moment = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** Each row's first cell is its heading. A keyboard can scroll a table that is too wide. */
export function table(label, headings, rows) {
  const head = html(
    "tr",
    {},
    headings.map((heading) => html("th", { scope: "col" }, heading)),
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
    html("table", {}, html("thead", {}, head), html("tbody", {}, body)),
  );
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

/** Runs an action, and writes in `element` why it failed. */
export async function reporting(element, action) {
  element.textContent = "";
  try {
    await action();
  } catch (error) {
    element.textContent = error.message;
  }
}
