// The page's entry point.
//
// Text goes into the page as text. The one exception is in markdown.js, which inserts the HTML
// that the server has sanitised.

import { setContextSize, startChat } from "./chat.js";
import { watchServer } from "./connection.js";
import { showStale, showStatus } from "./engine.js";
import { renderPostponed } from "./markdown.js";
import { showModels } from "./models.js";

startChat();
watchServer({
  onConnect: (model) => setContextSize(model.max_model_len),
  onStatus(status) {
    showModels(status);
    showStatus(status);
    renderPostponed();
  },
  onFailure: showStale,
});
