// One question with its answer: the record that is stored, and the elements that show it.

import { copyButton, make } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { thumbnail } from "./pictures.js";

export function newRecord(question, pictures) {
  // It starts as interrupted, since that is what a reload in mid-answer should find.
  const notice = "The answer was interrupted.";
  return { question, pictures, reasoning: "", answer: "", notice, canRetry: true, numTokens: 0 };
}

export class Turn {
  element = make("article", "turn");
  #details = make("details");
  #reasoning = new Text();
  #answer = new MarkdownView();
  #footer = make("div");
  #timer;

  constructor(record, onRetry) {
    record.pictures ??= []; // A chat that an earlier release stored has none.
    this.record = record;
    this.onRetry = onRetry;
    const reasoning = make("p", "reasoning");
    reasoning.append(this.#reasoning);
    this.#details.append(make("summary", "", "Reasoning"), reasoning);
    this.#details.open = true;
    this.#details.hidden = true;
    const question = make("p", "user", record.question);
    question.hidden = !record.question;
    this.element.append(...record.pictures.map(thumbnail));
    this.element.append(question, this.#details, this.#answer.element, this.#footer);
    this.#show(record.reasoning, record.answer);
    this.#showEnding();
  }

  begin() {
    const start = performance.now();
    const waiting = make("p", "waiting muted", "Waiting for the model to read the chat… ");
    const seconds = waiting.appendChild(make("span"));
    seconds.ariaHidden = "true";
    this.#timer = setInterval(() => {
      seconds.textContent = `${Math.round((performance.now() - start) / 1000)} s`;
    }, 1000);
    this.#footer.replaceChildren(waiting);
    this.#answer.element.ariaBusy = "true";
  }

  add(reasoning, answer) {
    if (!reasoning && !answer) return;
    this.#stopWaiting();
    this.record.reasoning += reasoning;
    this.record.answer += answer;
    this.#show(reasoning, answer);
  }

  end(notice, canRetry) {
    Object.assign(this.record, { notice, canRetry });
    this.#stopWaiting();
    this.#answer.element.ariaBusy = "false";
    this.#showEnding();
  }

  #stopWaiting() {
    clearInterval(this.#timer);
    this.#footer.replaceChildren();
  }

  #show(reasoning, answer) {
    if (reasoning) {
      this.#reasoning.appendData(reasoning);
      this.#details.hidden = false;
    }
    if (answer) this.#answer.append(answer);
  }

  #showEnding() {
    const { answer, notice, canRetry } = this.record;
    if (notice) this.#footer.append(make("p", "notice", notice));
    if (answer) this.#footer.append(copyButton("Copy answer", () => answer));
    if (canRetry) {
      const retry = this.#footer.appendChild(make("button", "retry", "Retry"));
      retry.addEventListener("click", this.onRetry);
    }
  }
}
