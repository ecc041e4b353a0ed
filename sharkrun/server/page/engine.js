// Draws the server's status beside the chat.

import { byId, make, setText } from "./dom.js";

const KINDS = { decode: "written", draft: "guessed", prefill: "read" };
const TIERS = {
  device: "Where the model runs",
  host: "Spare, in main memory",
  window: "For recent tokens",
  window_host: "Spare, for recent tokens",
  state: "For running summaries",
  state_host: "Spare, for running summaries",
};
const STATES = {
  waiting: "Waiting to start",
  prefilling: "Reading the prompt",
  decoding: "Writing the answer",
  preempted: "Paused to make room",
  swapped: "Paused, and moved to spare memory",
};
const RATE_WINDOW_MS = 2000;

let samples = []; // Of the number of tokens generated, for the rate.
let shownAt = null;
let shownJson = "";

export function showStatus(status) {
  shownAt = new Date();
  byId("numbers").hidden = !status.steps; // A model that is not loaded has none.
  setText(byId("stale"), "");
  if (status.model !== byId("model").textContent || !status.steps) samples = [];
  setText(byId("model"), status.model);
  if (!status.steps) return;
  showRate(status.generated_tokens);
  const json = JSON.stringify(status);
  if (json === shownJson) return; // Drawing it again would close a bar's tooltip.
  shownJson = json;
  showSteps(status.steps);
  showTiers(status.tiers);
  const requests = Object.entries(STATES).map(([state, label]) => [label, status.requests[state]]);
  showCounts("requests", requests);
  showCounts("totals", [
    ["Tokens written", status.generated_tokens],
    ["Prompt tokens reused, not read again", status.stats.cached_tokens],
    ["Pages reused from spare memory", status.stats.host_hit_pages],
    ["Pages reused from the disk", status.stats.disk_hit_pages],
    ["Pauses to make room", status.stats.preemptions],
    ["Restarts of the model's process", status.restarts],
  ]);
}

export function showStale() {
  samples = [];
  setText(byId("rate"), "–");
  const notice = shownAt
    ? `These numbers are stale: they are from ${shownAt.toLocaleTimeString()}.`
    : "The engine's numbers will show here once the page connects.";
  setText(byId("stale"), notice);
}

function showRate(tokens) {
  const now = performance.now();
  samples = [...samples.filter((each) => now - each.now < RATE_WINDOW_MS), { now, tokens }];
  const rate = (1000 * (tokens - samples[0].tokens)) / (now - samples[0].now || 1);
  setText(byId("rate"), Math.max(Math.round(rate), 0).toLocaleString());
}

function showSteps(steps) {
  const tallest = Math.max(4, ...steps.map((step) => step.decode + step.draft + step.prefill));
  const top = 2 ** Math.ceil(Math.log2(tallest));
  const ticks = [top, top / 2, 0].map((tick) => make("span", "", tick.toLocaleString()));
  byId("y-ticks").replaceChildren(...ticks);
  const bars = steps.map((step) => {
    const bar = Object.assign(make("div"), { title: describe(step) });
    bar.append(...kindsIn(step).map((kind) => segment(kind, "height", step[kind] / top)));
    return bar;
  });
  byId("steps").replaceChildren(...bars);
  setText(byId("latest"), steps.length ? `Last step: ${describe(steps.at(-1))}` : "No step yet");
}

function kindsIn(step) {
  return Object.keys(KINDS).filter((kind) => step[kind]);
}

function describe(step) {
  const counts = kindsIn(step).map(
    (kind) => `${step[kind]} ${step[kind] === 1 ? "token" : "tokens"} ${KINDS[kind]}`,
  );
  return `${counts.join(", ")} in ${(1000 * step.seconds).toFixed(1)} ms`;
}

function showTiers(tiers) {
  const parts = Object.entries(tiers).flatMap(([name, { size, held, cached }]) => {
    if (!size) return [];
    const meter = make("div", "meter");
    meter.append(segment("held", "width", held / size), segment("cached", "width", cached / size));
    const [inUse, kept, all] = [held, cached, size].map((count) => count.toLocaleString());
    const unit = name.startsWith("state") ? "slots" : "pages";
    const caption = `${TIERS[name]}: ${inUse} in use and ${kept} kept, of ${all} ${unit}`;
    return [make("p", "", caption), meter];
  });
  byId("tiers").replaceChildren(...parts);
}

// A part of a bar. It is never too small to see, unless it is nothing.
function segment(className, side, fraction) {
  const part = make("div", className);
  part.style[side] = fraction ? `max(${100 * fraction}%, 2px)` : "0";
  return part;
}

function showCounts(id, counts) {
  const rows = counts.flatMap(([label, count]) => [
    make("dt", "", label),
    make("dd", "", count.toLocaleString()),
  ]);
  byId(id).replaceChildren(...rows);
}
