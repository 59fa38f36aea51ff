// A signal and its threshold over time.

import { figure, html, moment, svg } from "./dom.js";

const [WIDTH, HEIGHT] = [340, 170];
const [LEFT, RIGHT, TOP, BOTTOM] = [46, WIDTH - 6, 10, HEIGHT - 22];

/** `series` is {time, value, threshold}, oldest first, and not empty. */
export function chart(title, series) {
  const [first, last] = [series[0], series.at(-1)];
  const heights = series.flatMap((point) => [point.value, point.threshold]);
  const [low, high] = [Math.min(0, ...heights), Math.max(...heights)];
  const x = scale(first.time, last.time, LEFT, RIGHT);
  const y = scale(low, high, BOTTOM, TOP);
  const trace = (field) => series.map((point) => `${x(point.time)},${y(point[field])}`).join(" ");
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const latest = `${figure(last.value)}, against a threshold of ${figure(last.threshold)}`;
  return html(
    "figure",
    { class: "card" },
    html("figcaption", {}, title, html("span", { class: "quiet" }, " (dashed: threshold)")),
    svg(
      "svg",
      {
        viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
        role: "img",
        "aria-label": `${title} was last ${latest}`,
      },
      svg("polyline", {
        class: "axis",
        points: `${LEFT},${TOP} ${LEFT},${BOTTOM} ${RIGHT},${BOTTOM}`,
      }),
      svg("polyline", {
        class: "level",
        points: `${LEFT},${y(first.threshold)} ${trace("threshold")}`,
      }),
      svg("polyline", { class: "value", points: trace("value") }),
      svg("circle", { cx: x(last.time), cy: y(last.value), r: 3 }),
      [low, high].map((value) => label(figure(value), LEFT - 5, y(value) + 4, "end")),
      series.length > 1 && label(moment(first.time), LEFT, HEIGHT - 5, "start"),
      label(moment(last.time), RIGHT, HEIGHT - 5, "end"),
    ),
  );
}

/** Maps from..to onto start..end. A range with no width maps to the end. */
const scale = (from, to, start, end) => (value) =>
  to > from ? start + ((value - from) / (to - from)) * (end - start) : end;
