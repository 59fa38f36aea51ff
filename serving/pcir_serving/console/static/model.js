// The model card, the shadow beside it, changing between them, and what every view says of it.

import { get, post } from "./api.js";
import { button, byId, confirmed, count, counted, facts, figure, given, html } from "./dom.js";
import { moment, notice, percent, quiet, redraw, table, tone, words } from "./dom.js";
import { plain } from "./messages.js";
import { may } from "./session.js";

const VERDICTS = {
  beats_baseline: "Passed its check.",
  fails_baseline: "Failed its check.",
  unchecked: "Not checked.",
};
const FORCEABLE = ["calibration_lost", "no_better_than_chance"];

/** The latest answer of /v1/model. */
export let served = null;

let shadowless = null; // A server gains no shadow while it runs, so one 404 is enough.

export function showModel(model) {
  served = model;
  redraw(byId("model-card"), model, card);
  redraw(byId("rollback"), model.previous, rollback);
  redraw(byId("model-options"), model, options);
  redraw(byId("serving"), [model.name ?? model.detector, model.revision], ([name, revision]) => [
    given(name),
    ` · ${revision}`,
  ]);
  redraw(byId("sites"), Object.keys(model.sites), (sites) =>
    sites.map((value) => html("option", { value })),
  );
  byId("job-model_mpp").placeholder = model.mpp ?? "needed for slides";
  byId("model-warning").hidden = model.check.verdict !== "fails_baseline";
}

export async function refreshShadow() {
  if (shadowless === served.revision || !may("review", "monitor")) return;
  const report = await get("v1/shadow").catch((error) => {
    if (error.status !== 404) throw error;
    shadowless = served.revision;
    return null;
  });
  redraw(byId("shadow"), report, () => report && comparison(report));
}

const checkOf = (check, attributes) =>
  html(
    "span",
    { class: `notice ${tone(check.verdict)}`, ...attributes },
    html("strong", {}, VERDICTS[check.verdict] ?? words(check.verdict)),
    ` ${check.message}`,
  );

/** Changes the model once the user has agreed, and asks again before going past a refusal. */
async function change(route, question, verb) {
  if (!(await confirmed(question, verb))) return;
  const model = await post(route).catch(async (error) => {
    if (!FORCEABLE.includes(error.code)) throw error;
    return (await confirmed(error.message, `${verb} anyway`)) && post(`${route}?force=true`);
  });
  if (model) showModel(model);
  await refreshShadow();
}

function rollback(previous) {
  if (!previous) return null;
  const name = [given(previous.name ?? "The model"), ` (${previous.revision})`];
  const act = () =>
    change("v1/model/rollback", ["Return to ", name, ", for everyone?"], "Roll back");
  return [quiet("Before this: ", name), may() && button("Roll back", act, { id: "roll-back" })];
}

function card(model) {
  const { check, data, input_size: side } = model;
  const total = (field) => Object.values(data.sites).reduce((sum, site) => sum + site[field], 0);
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
    checkOf(check, { id: "verdict" }),
    facts({
      Name: model.name && given(model.name),
      Tissue: given(model.tissue ?? "not stated"),
      "Intended use": given(model.intended_use ?? "not stated"),
      "Learnt from": model.learnt_from,
      Created: model.created ? moment(model.created) : "not recorded",
      Revision: model.revision,
      Parent: model.parent,
      Detector: `${model.detector}, ${model.precision.toUpperCase()}`,
      Patches: `${side}×${side} at ${model.mpp ? `${figure(model.mpp)} µm per pixel` : "an unrecorded resolution"}`,
      "Promised false-positive rate": `${percent(model.false_alarm_rate)}, on average over slides`,
      "Fitted on": `${count(total("fitted"))} patches and ${counted(data.known_anomalies, "known anomaly", "known anomalies")}`,
      "Held out": `${count(total("held_out"))} patches`,
      "Graph's SHA-256": model.model,
    }),
    html("h3", {}, "Calibration"),
    table(
      "Calibration",
      ["Site", "Patches", "Slides", "Cut-off"],
      [...calibrations, [html("em", {}, "any other"), "–", "–", figure(model.threshold)]],
    ),
    html("h3", {}, "Training sites"),
    table("Training sites", ["Site", "Patches fitted", "Patches held out", "Slides"], training),
  ];
}

function options({ seed, options, versions }) {
  const entries = Object.entries({ seed, ...options, ...versions })
    .filter(([, value]) => value !== null)
    .map(([name, value]) => [
      words(name),
      typeof value === "string" ? value : JSON.stringify(value),
    ]);
  return html(
    "details",
    {},
    html("summary", {}, "Options and versions"),
    facts(Object.fromEntries(entries)),
  );
}

function comparison({ shadow, share, shed, failed, sites, check, refusal, is_live: isLive }) {
  if (isLive) return notice("", "The shadow has been put in service.");
  const question = [`Put revision ${shadow.revision} in service, for everyone?`, checkOf(check)];
  const act = () => change("v1/shadow/switch", question, "Switch");
  const rows = sites.map((site) => [
    [
      given(site.site),
      site.calibrated && !site.shadow_calibrated && quiet("The shadow is not calibrated here."),
    ],
    count(site.patches),
    ...[site.agreement, site.flag_rate, site.shadow_flag_rate].map(percent),
    ...[site.live_only, site.shadow_only].map(count),
  ]);
  const headings = [
    "Site",
    "Patches",
    "Agreement",
    "Live flags",
    "Shadow flags",
    "Live only",
    "Shadow only",
  ];
  return [
    html(
      "div",
      { class: "spread" },
      html("h3", {}, `Shadow: revision ${shadow.revision}`),
      may() && button("Switch to it", act, { id: "switch" }),
    ),
    checkOf(check),
    refusal && notice("warn", plain(refusal)),
    sites.length
      ? table("Shadow", headings, rows)
      : html("p", { class: "empty" }, "It has scored nothing yet, and sees no slides or other jobs."),
    quiet(
      `It scores ${percent(share)} of live patches, and changes no answer. ${count(shed)} were shed ` +
        `under load, and ${count(failed)} failed. Agreement does not say which model is right: ` +
        "only a comparison on reviewed slides does.",
    ),
    html("h3", {}, "The model in service"),
  ];
}
