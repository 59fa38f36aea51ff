// The model card, and what every view says of the model.

import { byId, count, figure, given, html, redraw, table, words } from "./dom.js";

const VERDICTS = {
  beats_baseline: "Passed its check.",
  fails_baseline: "Failed its check.",
  unchecked: "Not checked.",
};

export function showModel(model) {
  redraw(byId("model-card"), model, card);
  redraw(byId("serving"), `${model.detector} · ${model.model.slice(0, 12)}`, (text) => text);
  redraw(byId("sites"), Object.keys(model.sites), (sites) =>
    sites.map((value) => html("option", { value })),
  );
  byId("model-warning").hidden = model.check.verdict !== "fails_baseline";
  byId("model-warning").textContent = "This model failed its check. Do not rely on its scores.";
}

function card(model) {
  const { check, data, input_size: side } = model;
  const calibrations = Object.entries(model.sites).map(([name, site]) => [
    given(name),
    count(site.patches),
    site.slides || "unknown",
    figure(site.threshold),
  ]);
  const training = Object.entries(data.sites).map(([name, site]) => [
    given(name),
    count(site.fitted),
    count(site.held_out),
    site.slides || "unknown",
  ]);
  return [
    html(
      "p",
      { id: "verdict", class: `notice ${check.verdict}` },
      html("strong", {}, VERDICTS[check.verdict] ?? words(check.verdict)),
      ` ${check.message}`,
    ),
    facts({
      Detector: `${model.detector}, ${model.precision.toUpperCase()}`,
      Patches: `${side}×${side} at ${model.mpp ? `${figure(model.mpp)} µm a pixel` : "an unrecorded resolution"}`,
      "False-alarm rate": `${figure(100 * model.false_alarm_rate)}%, on average over slides`,
      "Training data": `${count(data.normal)} normal rows, ${count(data.known_anomalies)} known anomalies`,
      "SHA-256": model.model,
    }),
    html("h3", {}, "Calibration"),
    table(
      "Calibration",
      ["Site", "Patches", "Slides", "Threshold"],
      [...calibrations, [html("em", {}, "any other"), "–", "–", figure(model.threshold)]],
    ),
    html("h3", {}, "Training sites"),
    table("Training sites", ["Site", "Patches fitted", "Patches held out", "Slides"], training),
    html("h3", {}, "Options and versions"),
    facts({ seed: model.seed, ...model.options, ...model.versions }),
  ];
}

function facts(entries) {
  const pairs = Object.entries(entries)
    .filter(([, value]) => value !== null)
    .flatMap(([name, value]) => [
      html("dt", {}, words(name)),
      html("dd", {}, typeof value === "string" ? value : JSON.stringify(value)),
    ]);
  return html("dl", {}, pairs);
}
