// A signal and its alarm level over time, with resets and model changes marked.

import { html, moment, svg } from "./dom.js";

const [WIDTH, HEIGHT] = [340, 170];
const [LEFT, RIGHT, TOP, BOTTOM] = [46, WIDTH - 6, 16, HEIGHT - 22];
const GAP_MS = 5 * 60_000; // There is a point for each minute with traffic.
const EVENTS = { reset: "reset", model_changed: "new model" };

/** `points` are {time, event, value, threshold}, oldest first. At least one has a value. */
export function chart(title, format, points) {
  const readings = points.filter((point) => point.value !== undefined);
  const [first, last, latest] = [points[0], points.at(-1), readings.at(-1)];
  const heights = readings.flatMap((point) => [point.value, point.threshold]);
  const [low, high] = [Math.min(0, ...heights), Math.max(...heights)];
  const x = scale(first.time, last.time, LEFT, RIGHT);
  const y = scale(low, high, BOTTOM, TOP);
  const line = (kind, corners) => svg("polyline", { class: kind, points: corners.join(" ") });
  const trace = (run, field) => run.map((point) => [x(point.time), y(point[field])]);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const mark = ({ time, event }) => [
    line("event", [
      [x(time), TOP],
      [x(time), BOTTOM],
    ]),
    label(EVENTS[event], x(time), TOP - 5, x(time) > WIDTH / 2 ? "end" : "start"),
  ];
  const reading = `${format(latest.value)}, against an alarm level of ${format(latest.threshold)}`;
  return html(
    "figure",
    { class: "card" },
    html("figcaption", {}, title, html("span", { class: "quiet" }, " (dashed: alarm level)")),
    svg(
      "svg",
      {
        viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
        role: "img",
        "aria-label": `${title} was last ${reading}`,
      },
      line("axis", [
        [LEFT, TOP],
        [LEFT, BOTTOM],
        [RIGHT, BOTTOM],
      ]),
      line("level", [[LEFT, y(readings[0].threshold)], ...trace(readings, "threshold")]),
      points.filter((point) => point.event).map(mark),
      runs(points).map((run) => [
        line("value", trace(run, "value")),
        svg("circle", { cx: x(run.at(-1).time), cy: y(run.at(-1).value), r: 2.5 }),
      ]),
      [low, high].map((value) => label(format(value), LEFT - 5, y(value) + 4, "end")),
      points.length > 1 && label(moment(first.time), LEFT, HEIGHT - 5, "start"),
      label(moment(last.time), RIGHT, HEIGHT - 5, "end"),
    ),
  );
}

/** Splits the readings wherever a line would claim something that was not measured. */
function runs(points) {
  const found = [[]];
  for (const point of points) {
    const isGap = point.time - found.at(-1).at(-1)?.time > GAP_MS;
    if (isGap || point.event || point.value === undefined) found.push([]);
    if (point.value !== undefined) found.at(-1).push(point);
  }
  return found.filter((run) => run.length);
}

/** Maps from..to onto start..end. A range with no width maps to the end. */
const scale = (from, to, start, end) => (value) =>
  to > from ? start + ((value - from) / (to - from)) * (end - start) : end;
