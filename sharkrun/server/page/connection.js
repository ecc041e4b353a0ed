// Polls the server's status, says why when that fails, and takes the API key.

import { fetchJson, getKey, setKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { choose, chosenModel } from "./models.js";

const POLL_MS = 400;
const RETRY_MS = 2000;
const TIMEOUT_MS = 5000;
const TYPING_MS = 700; // A key is tried after this long a pause in typing it.

export function watchServer({ onConnect, onStatus, onFailure }) {
  let isConnected = false;
  let timer;
  let latestPoll = 0; // The result of any earlier poll is out of date.

  function pollIn(delayMs) {
    clearTimeout(timer);
    timer = setTimeout(poll, delayMs, ++latestPoll);
  }

  async function poll(number) {
    if (document.hidden) return;
    try {
      const models = isConnected ? null : await fetchJson("v1/models", TIMEOUT_MS);
      if (models && !models.data.some((each) => each.id === chosenModel())) choose(null);
      const query = chosenModel() ? `?model=${encodeURIComponent(chosenModel())}` : "";
      const status = await fetchJson(`status${query}`, TIMEOUT_MS);
      if (number !== latestPoll) return;
      if (models) onConnect(models.data.find((each) => each.id === status.model));
      isConnected = true;
      byId("banner").hidden = true;
      byId("key").ariaInvalid = "false";
      setText(byId("problem"), "");
      onStatus(status);
    } catch (error) {
      if (number !== latestPoll) return;
      isConnected = false;
      showProblem(error);
      onFailure();
    }
    setText(byId("reconnect"), "Retry now");
    pollIn(isConnected ? POLL_MS : RETRY_MS);
  }

  byId("key").value = getKey();
  byId("key-form").hidden = !getKey();
  byId("key").addEventListener("input", () => {
    setKey(byId("key").value);
    pollIn(TYPING_MS);
  });
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    pollIn(0);
  });
  byId("models").addEventListener("change", () => {
    choose(byId("models").value);
    isConnected = false; // So that the model's context size is read again.
    pollIn(0);
  });
  byId("reconnect").addEventListener("click", () => {
    setText(byId("reconnect"), "Trying…");
    pollIn(0);
  });
  document.addEventListener("visibilitychange", () => pollIn(0));
  pollIn(0);
}

function showProblem(error) {
  const needsKey = error.status === 401;
  const advice = needsKey
    ? "Enter the one that the server was given with --api-key or SHARKRUN_API_KEY."
    : "This page will reconnect by itself.";
  byId("banner").hidden = false;
  byId("reconnect").hidden = needsKey;
  byId("key").ariaInvalid = String(needsKey);
  setText(byId("problem"), `${error.message} ${advice}`);
  if (needsKey && byId("key-form").hidden) {
    byId("key-form").hidden = false;
    if (!byId("prompt").value) byId("key").focus();
  }
}
