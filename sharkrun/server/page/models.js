// On a server with several models: lists them, and lets the user choose the one to chat with.

import { byId, make, setText } from "./dom.js";
import { load, save } from "./storage.js";

const NOT_LOADED = "This model loads when it is sent a message. Its numbers will show here then.";

let chosen = load("model", null);
let listedJson = "";

// Null leaves the choice to the server.
export const chosenModel = () => chosen;

export function choose(name) {
  chosen = name;
  save("model", name);
}

export function showModels({ model, models = [], steps }) {
  byId("pool").hidden = !models.length;
  setText(byId("unloaded"), steps ? "" : NOT_LOADED);
  const json = JSON.stringify(models);
  if (json === listedJson) return;
  listedJson = json;
  const rows = models.flatMap(({ name, state }) => [make("dt", "", name), make("dd", "", state)]);
  byId("states").replaceChildren(...rows);

  const names = models.filter((each) => each.can_chat).map((each) => each.name);
  const select = byId("models");
  byId("picker").hidden = names.length < 2;
  if (String(names) === String([...select.options].map((option) => option.value))) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === model)));
}
