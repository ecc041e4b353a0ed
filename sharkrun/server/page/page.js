// Everything from the server or the user goes into the page as text, never as markup.

const byId = (id) => document.getElementById(id);

function make(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    byId("key-row").hidden = false;
    throw new Error("Enter this server's API key above.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// The chat

let messages = [];
let answering = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const whole = (rest + part.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) {
      if (event !== "data: [DONE]") yield JSON.parse(event.slice("data: ".length));
    }
  }
}

async function ask(content) {
  const turns = byId("turns");
  const history = messages;
  const asked = { role: "user", content };
  const [reasoning, answer] = [make("p", "reasoning"), make("p", "assistant")];
  turns.append(make("p", "user", content), reasoning, answer);
  turns.scrollTop = turns.scrollHeight;
  setAnswering(new AbortController());
  try {
    const temperature = byId("temperature").valueAsNumber;
    const body = JSON.stringify({ messages: [...history, asked], temperature, stream: true });
    const options = { method: "POST", body, signal: answering.signal };
    for await (const event of events(await call("v1/chat/completions", options))) {
      if (event.error) throw new Error(event.error.message);
      const isFollowing = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      const { delta } = event.choices[0];
      if (delta.reasoning) reasoning.append(delta.reasoning);
      if (delta.content) answer.append(delta.content);
      if (isFollowing) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") turns.append(make("p", "error", error.message));
    if (error.name !== "AbortError" && !answer.textContent) byId("prompt").value ||= content;
  }
  if (answer.textContent) history.push(asked, { role: "assistant", content: answer.textContent });
  setAnswering(null);
}

function setAnswering(controller) {
  answering = controller;
  byId("send").disabled = Boolean(controller);
  byId("stop").disabled = !controller;
}

byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("prompt").value;
  if (answering || !content.trim()) return;
  byId("prompt").value = "";
  ask(content);
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("form").requestSubmit();
});
byId("stop").addEventListener("click", () => answering?.abort());
byId("clear").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  byId("turns").replaceChildren();
});

// The engine

const KINDS = ["decode", "draft", "prefill"];
const samples = [];

function share(className, side, fraction) {
  const part = make("div", className);
  part.style[side] = fraction ? `max(${100 * fraction}%, 2px)` : "0";
  return part;
}

function showSteps(steps) {
  const tallest = Math.max(8, ...steps.map((step) => step.decode + step.draft + step.prefill));
  const describe = (step) =>
    `${KINDS.map((kind) => `${step[kind]} ${kind}`).join(", ")}` +
    ` in ${(1000 * step.seconds).toFixed(1)} ms`;
  const bars = steps.map((step) => {
    const bar = Object.assign(make("div"), { title: describe(step) });
    bar.append(...KINDS.map((kind) => share(kind, "height", step[kind] / tallest)));
    return bar;
  });
  byId("steps").replaceChildren(...bars);
  byId("latest").textContent = steps.length ? `Last: ${describe(steps.at(-1))}` : "No step yet";
}

function showTiers(tiers) {
  const parts = Object.entries(tiers).flatMap(([name, { size, held, cached }]) => {
    if (!size) return [];
    const meter = make("div", "meter");
    meter.append(share("held", "width", held / size), share("cached", "width", cached / size));
    return [make("p", "", `${name}: ${held} held and ${cached} cached, of ${size}`), meter];
  });
  byId("tiers").replaceChildren(...parts);
}

function showCounts(id, counts) {
  const rows = Object.entries(counts).flatMap(([name, count]) => [
    make("dt", "", name),
    make("dd", "", count.toLocaleString()),
  ]);
  byId(id).replaceChildren(...rows);
}

function showRate(tokens) {
  const now = performance.now();
  samples.push({ now, tokens });
  const first = samples.length > 4 ? samples.shift() : samples[0];
  const rate = (1000 * (tokens - first.tokens)) / (now - first.now || 1);
  byId("rate").textContent = Math.max(Math.round(rate), 0);
}

async function watch() {
  try {
    if (!document.hidden) {
      const status = await (await call("status")).json();
      byId("model").textContent = status.model;
      showRate(status.generated_tokens);
      showSteps(status.steps);
      showTiers(status.tiers);
      showCounts("requests", status.requests);
      showCounts("totals", {
        "tokens generated": status.generated_tokens,
        "prompt tokens found cached": status.stats.cached_tokens,
        "pages from the host": status.stats.host_hit_pages,
        "pages from the disk": status.stats.disk_hit_pages,
        preemptions: status.stats.preemptions,
        "worker restarts": status.restarts,
      });
      byId("problem").textContent = "";
    }
  } catch (error) {
    byId("problem").textContent = error.message;
  }
  setTimeout(watch, 400);
}

watch();
