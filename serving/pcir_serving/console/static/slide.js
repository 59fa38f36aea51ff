// One slide: its diagnosis, and the way on through the worklist.

import { call, get, jsonBody, post } from "./api.js";
import { button, byId, count, fill, given, html, notice, quiet, redraw } from "./dom.js";
import { confirmed, reporting, showError, tone } from "./dom.js";
import { closeFindings, readFindings, showFindings } from "./findings.js";
import { hint, onKeys } from "./keys.js";
import { plain } from "./messages.js";
import { address, may } from "./session.js";
import { DIAGNOSES, diagnosis, page, signature, slideLink, slideUrl, title } from "./slides.js";
import { driftAlarms, inDrift, uncalibrated } from "./verdicts.js";
import { place, refreshBacklog, remaining, worklistLink } from "./worklist.js";

const KEYS = { normal: "N", anomalous: "A", undetermined: "U" };

let opened = null; // {id, slide, isBusy}. The slide is there once it is on the screen.
const trail = []; // The slides that were left for the next, so that Previous finds reviewed ones.
let lastReviewed = null; // The slide as it was before, so that its review can be undone.

const filters = () => address().options;

export async function refreshSlide(id) {
  if (opened?.id !== id) await open(id);
  const [alarms, slide] = [await driftAlarms(), opened?.slide];
  if (!slide) return;
  showRemaining();
  redraw(byId("slide-warnings"), [slide.id, alarms], () => [
    slide.message &&
      notice(
        tone(slide.quality),
        html("strong", {}, `Scan: ${slide.quality}. `),
        plain(slide.message),
      ),
    slide.earlier_patients.length > 0 &&
      notice("warn", "It was also sent as case ", given(slide.earlier_patients.join(", ")), "."),
    slide.calibrated === false && uncalibrated(slide.site),
    slide.folder && [
      inDrift(slide.site, alarms),
      slide.pixels_message &&
        notice("", "Only the tissue's shape is shown. ", plain(slide.pixels_message)),
    ],
  ]);
}

function close() {
  opened = null;
  closeFindings();
  byId("slide-layout").hidden = true;
  fill(byId("slide-title"));
  redraw(byId("slide-warnings"), null, () => null);
}

async function open(id) {
  close();
  const mine = (opened = { id });
  byId("to-worklist").href = worklistLink(filters());
  try {
    const slide = await get(slideUrl(mine));
    const findings = slide.bounds && (await readFindings(slide).catch(withoutFindings));
    if (opened !== mine) return;
    mine.slide = slide;
    place.set({ id, filters: { ...filters(), find: "" } });
    fill(byId("slide-title"), title(slide));
    byId("slide-layout").hidden = false;
    byId("note").value = slide.review?.note ?? "";
    showReview(slide.review);
    showFindings(slide, findings);
  } catch (error) {
    if (opened !== mine) return;
    if (![404, 422].includes(error.status)) {
      opened = null; // So that it is tried again.
      throw error;
    }
    redraw(byId("slide-warnings"), error.message, (text) => notice("bad", text));
  }
}

/** A slide whose results are damaged must not hold up the slides after it. */
function withoutFindings(error) {
  if (![404, 422].includes(error.status)) throw error;
  showError(`The model's findings cannot be shown. ${error.message}`);
}

function showRemaining() {
  const { site, state } = filters();
  const left = remaining(
    (group) => !site || group.site === site,
    state === "drawn" ? "drawn" : "slides",
  );
  fill(byId("slide-remaining"), `${count(left)} left to review`);
}

function showReview(review) {
  const choice = ([name, text]) =>
    button([text, hint(KEYS[name])], () => decide(name), {
      "aria-pressed": review?.diagnosis === name,
    });
  byId("review-form").hidden = !may("review");
  fill(byId("diagnoses"), Object.entries(DIAGNOSES).map(choice));
  fill(
    byId("review-status"),
    review &&
      quiet(
        [diagnosis(review), " by ", signature(review), ". "],
        may("review") ? button("Withdraw", withdraw, { class: "link" }) : given(review.note),
      ),
  );
}

const send = (slide, { diagnosis, note }) =>
  post(`${slideUrl(slide)}/review`, jsonBody({ diagnosis, note }));

/** Runs one step at a time, and none before the slide is shown: no key may act on an unseen one. */
async function withSlide(step) {
  const mine = opened;
  if (!mine?.slide || mine.isBusy) return;
  mine.isBusy = true;
  try {
    const next = await step(mine.slide);
    if (next && opened === mine) {
      close();
      location.hash = next;
    }
  } finally {
    mine.isBusy = false;
  }
}

/** The server finds it by rank, so a review that takes a slide off the list makes it skip none. */
const neighbour = async (slide, options) =>
  (await page({ ...filters(), after: slide.id, limit: 1, ...options })).slides[0];

/** Two reviewers of one list both start at its top, and neither may overrule the other unawares. */
async function mayReplace(slide) {
  const [seen, { review }] = [slide.review, await get(slideUrl(slide))];
  showReview((slide.review = review));
  if (!review || review.time === seen?.time) return true;
  const news = ["Meanwhile this was diagnosed as ", diagnosis(review), " by ", signature(review)];
  if (await confirmed([news, ". Replace that with yours?"], "Replace")) return true;
  byId("note").value = review.note;
  return false;
}

const decide = (name) =>
  withSlide(async (slide) => {
    if (!may("review") || !(await mayReplace(slide))) return null;
    const { review } = await send(slide, { diagnosis: name, note: byId("note").value });
    lastReviewed = { ...slide, filters: filters() };
    showReview((slide.review = review));
    fill(byId("undo-text"), title(slide), ": ", diagnosis(review));
    byId("undo-bar").hidden = false;
    await refreshBacklog();
    // Slides that were passed over, or that came in meanwhile, rank before this one.
    const isQueue = !["reviewed", "all"].includes(filters().state);
    const next = (await neighbour(slide)) ?? (isQueue && (await neighbour(slide, { after: "" })));
    return onwardTo(next, slide);
  });

const withdraw = () =>
  withSlide(async (slide) => {
    await call("DELETE", `${slideUrl(slide)}/review`);
    showReview((slide.review = null));
    await refreshBacklog().then(showRemaining);
  });

function onwardTo(next, from) {
  trail.push(from.id);
  return next ? slideLink(next, filters()) : worklistLink(filters());
}

const forward = () => withSlide(async (slide) => onwardTo(await neighbour(slide), slide));

const back = () =>
  withSlide(async (slide) => {
    const last = trail.length ? { id: trail.pop() } : await neighbour(slide, { order: "reverse" });
    return last && slideLink(last, filters());
  });

async function undo() {
  const slide = lastReviewed;
  if (!slide || opened?.isBusy) return;
  await (slide.review ? send(slide, slide.review) : call("DELETE", `${slideUrl(slide)}/review`));
  if (trail.at(-1) === slide.id) trail.pop();
  forgetUndo();
  close();
  location.hash = slideLink(slide, slide.filters);
  await open(slide.id); // The address may be the same as before.
}

function forgetUndo() {
  lastReviewed = null;
  byId("undo-bar").hidden = true;
}

const ACTIONS = { next: forward, previous: back, undo };
for (const [id, action] of Object.entries(ACTIONS)) {
  byId(id).addEventListener("click", () => reporting(action));
}
byId("note").addEventListener("keydown", ({ key, target }) => {
  if (key !== "Enter" && key !== "Escape") return;
  target.blur();
  const review = opened?.slide?.review;
  if (key === "Enter" && review) reporting(() => decide(review.diagnosis));
});
onKeys("slide", {
  ...Object.fromEntries(
    Object.entries(KEYS).map(([name, k]) => [k.toLowerCase(), () => decide(name)]),
  ),
  j: ACTIONS.next,
  k: ACTIONS.previous,
  z: undo,
  c: () => byId("note").focus(),
  w: () => byId("to-worklist").click(),
});
onKeys("worklist", { z: undo });
addEventListener("hashchange", () => {
  if (address().subject !== opened?.id) close();
  if (address().view !== "slide") trail.length = 0;
  if (!["slide", "worklist"].includes(address().view)) forgetUndo();
});
