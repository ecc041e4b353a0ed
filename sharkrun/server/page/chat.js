// The chat: its turns, its controls, and the request for each answer.

import { fetchEvents } from "./api.js";
import { byId, setText } from "./dom.js";
import { chosenModel } from "./models.js";
import { hasPictures, putBackPictures, startPictures, takePictures } from "./pictures.js";
import { load, save } from "./storage.js";
import { Turn, newRecord } from "./turn.js";

const CONTEXT_FULL =
  "The context is full: the model can read no more of this chat. Press Clear to start a new one.";
const LENGTH_LIMIT = "The answer reached the model's limit for one reply. Ask it to go on.";

const box = byId("prompt");
let turns = [];
let cleared = []; // The records that Undo brings back.
let answering = null; // The AbortController of the open request.
let contextSize = null;
let isFollowing = true; // Whether the chat scrolls to show new text.

export function startChat() {
  const stored = load("chat", {});
  cleared = stored.cleared ?? [];
  box.value ||= stored.draft ?? "";
  if (stored.temperature) byId("temperature").value = stored.temperature;
  restore(stored.records ?? []);

  byId("form").addEventListener("submit", (event) => {
    event.preventDefault();
    const question = box.value;
    if (answering || !(question.trim() || hasPictures())) return;
    box.value = "";
    ask({ question, pictures: takePictures() });
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("form").requestSubmit();
  });
  byId("stop").addEventListener("click", () => {
    answering?.abort();
    box.focus();
  });
  byId("clear").addEventListener("click", clear);
  byId("undo").addEventListener("click", () => {
    restore(cleared.splice(0));
    box.focus();
  });
  addEventListener("pagehide", store);
  document.addEventListener("visibilitychange", store);
  followNewText();
  startPictures();
}

export function setContextSize(size) {
  contextSize = size;
  showControls();
}

async function ask({ question, pictures }) {
  const turn = new Turn(newRecord(question, pictures), retry);
  turns.push(turn);
  byId("turns").append(turn.element);
  turn.begin();
  isFollowing = true;
  answering = new AbortController();
  setText(byId("notice"), "");
  box.focus();
  update();
  try {
    const finishReason = await streamAnswer(turn, answering.signal);
    const isFull = contextSize && turn.record.numTokens >= contextSize;
    const isEmpty = !turn.record.answer.trim();
    if (isFull) turn.end(CONTEXT_FULL, false);
    else if (finishReason === "length") turn.end(LENGTH_LIMIT, false);
    else turn.end(isEmpty ? "The model gave an empty answer." : "", isEmpty);
  } catch (error) {
    turn.end(answering.signal.aborted ? "You stopped this answer." : error.message, true);
    if (error.isRefusal && turns.at(-1) === turn) takeBack(error);
  }
  answering = null;
  if (document.activeElement === byId("stop")) box.focus(); // It is about to be disabled.
  update();
}

// Returns the finish reason.
async function streamAnswer(turn, signal) {
  const request = {
    model: chosenModel() ?? undefined,
    messages: messages(),
    temperature: byId("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  let finishReason;
  for await (const { choices, usage } of fetchEvents("v1/chat/completions", request, signal)) {
    if (usage) turn.record.numTokens = usage.total_tokens;
    for (const { delta, finish_reason } of choices) {
      turn.add(delta.reasoning ?? "", delta.content ?? "");
      finishReason = finish_reason;
    }
  }
  return finishReason;
}

// Many templates require roles to alternate, so a question with no answer joins the next one.
function messages() {
  const list = [];
  for (const { question, pictures, answer } of turns.map((turn) => turn.record)) {
    if (list.at(-1)?.role === "user") list.at(-1).text += `\n\n${question}`;
    else list.push({ role: "user", text: question, pictures: [] });
    list.at(-1).pictures.push(...pictures);
    if (answer.trim()) list.push({ role: "assistant", text: answer, pictures: [] });
  }
  return list.map(({ role, text, pictures }) => {
    const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
  });
}

// Returns the record of the turn that it removes.
function removeLastTurn() {
  const { element, record } = turns.pop();
  element.remove();
  return record;
}

function retry() {
  if (!answering) ask(removeLastTurn());
}

// Puts a refused question back in the box. In the history, it would get every later one refused.
function takeBack(error) {
  const { question, pictures } = removeLastTurn();
  box.value = [question, box.value].filter(Boolean).join("\n\n");
  putBackPictures(pictures);
  let notice = error.message;
  if (error.code === "context_length_exceeded" || error.status === 413) {
    notice = turns.length
      ? "The context is full: the chat and this message are more than the model can read. " +
        "Shorten the message, or press Clear to start a new chat."
      : "This message is longer than the model's context, the most that it can read. Shorten it.";
  }
  setText(byId("notice"), notice);
}

function clear() {
  answering?.abort();
  cleared = turns.splice(0).map((turn) => turn.record);
  byId("turns").replaceChildren();
  setText(byId("notice"), "");
  box.focus();
  update();
}

// Puts stored turns ahead of those that are showing.
function restore(records) {
  const restored = records.map((record) => new Turn(record, retry));
  turns = [...restored, ...turns];
  byId("turns").prepend(...restored.map((turn) => turn.element));
  isFollowing = true;
  update();
}

function update() {
  showControls();
  store();
}

function showControls() {
  byId("send").disabled = Boolean(answering);
  byId("stop").disabled = !answering;
  byId("clear").disabled = !turns.length;
  byId("undo").hidden = !cleared.length;
  const counted = turns.findLast((turn) => turn.record.numTokens);
  let usage = "";
  if (counted && contextSize) {
    const used = Math.min(counted.record.numTokens, contextSize);
    usage = `Context: ${used.toLocaleString()} of ${contextSize.toLocaleString()} tokens`;
  }
  setText(byId("context"), usage);
}

function store() {
  const records = turns.map((turn) => turn.record);
  const chat = { records, cleared, draft: box.value, temperature: byId("temperature").value };
  if (!save("chat", chat) && records.length && !byId("notice").textContent) {
    setText(byId("notice"), "The browser will not store this chat, so a reload may lose it.");
  }
}

// Keeps the end of the chat in view, unless the reader has scrolled up.
function followNewText() {
  const scroller = byId("scroller");
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 8) isFollowing = true;
    else if (scrollTop < lastTop) isFollowing = false;
    lastTop = scrollTop;
  });
  const observer = new ResizeObserver(() => {
    if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  });
  observer.observe(byId("turns"));
  observer.observe(scroller);
}
