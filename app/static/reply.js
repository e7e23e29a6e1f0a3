// One reply on the page. What the model writes only ever becomes text nodes.

import { asCurl } from "./api.js";
import { $, count, fromTemplate } from "./dom.js";

const ENDINGS = {
  end_of_turn: "Finished its turn",
  stop_string: "Met the stop string",
  stop_token: "Met the stop token",
  tool_call: "Called a tool",
  max_tokens: "Cut at max tokens",
  context_window: "Cut at the end of the context",
  deadline: "Cut at the time limit",
};

export class Reply {
  element = fromTemplate("reply");
  #calls = [];
  #sentAt = performance.now();
  #firstTokenAt;
  #finishReason;

  constructor(request) {
    const curl = this.#part(".curl");
    curl.textContent = asCurl(request);
    this.#part("footer button").onclick = async ({ target }) => {
      curl.hidden = false;
      curl.scrollIntoView({ block: "nearest" });
      try {
        await navigator.clipboard.writeText(curl.textContent);
        target.textContent = "Copied";
        setTimeout(() => (target.textContent = "Copy as curl"), 2000);
      } catch {
        getSelection().selectAllChildren(curl); // plain HTTP has no clipboard
      }
    };
  }

  #part(selector) {
    return $(selector, this.element);
  }

  absorb({ choices: [choice], usage }) {
    this.#firstTokenAt ??= performance.now();
    if (usage) this.#showUsage(usage);
    if (!choice) return;
    const { content, reasoning, tool_calls: calls = [] } = choice.delta;
    if (content) this.#part(".content").append(content);
    if (reasoning) {
      this.#part(".reasoning").hidden = false;
      this.#part(".reasoning p").append(reasoning);
    }
    for (const call of calls) this.#absorbCall(call);
    if (choice.finish_reason) this.#showEnding(choice);
  }

  #absorbCall({ index, id, function: { name, arguments: text } }) {
    const element = () => this.#part(".calls").appendChild(fromTemplate("call"));
    const call = (this.#calls[index] ??= { id, name, text: "", element: element() });
    call.text += text;
    $("code", call.element).textContent = `${call.name} ${call.text}`;
  }

  #showEnding({ finish_reason: reason, finish_cause: cause, stop_reason: match }) {
    this.#finishReason = reason;
    const words = ENDINGS[reason === "tool_calls" ? "tool_call" : cause] ?? cause;
    const ending = this.#part(".ending");
    ending.textContent = match == null ? words : `${words} ${JSON.stringify(match)}`;
    ending.title = `finish_reason: ${reason}, finish_cause: ${cause}`;
    ending.classList.toggle("cut", reason === "length");
  }

  #showUsage({ completion_tokens: tokens, completion_tokens_details: details, ...usage }) {
    const seconds = (performance.now() - this.#firstTokenAt) / 1000;
    const facts = [
      count(tokens, "token"),
      tokens > 1 && seconds > 0.05 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`, // one burst has no rate
      `first after ${Math.round(this.#firstTokenAt - this.#sentAt)} ms`,
      `${usage.prompt_tokens_details.cached_tokens} of ${count(usage.prompt_tokens, "prompt token")} cached`,
    ];
    this.#part(".speed").textContent = facts.filter(Boolean).join(" · ");
    this.#part("summary").textContent = `Reasoning, ${count(details.reasoning_tokens, "token")}`;
  }

  fail(error) {
    if (error.name === "AbortError") this.#part(".ending").textContent = "Stopped by you";
    else this.#part(".error").textContent = error.message;
    this.#part(".ending").classList.add("cut");
  }

  // Calls that were cut off are shown, but cannot be answered or sent back.
  get #wholeCalls() {
    return this.#finishReason === "tool_calls" ? this.#calls : [];
  }

  // The turn for the next request's history, if the model said anything.
  get message() {
    const content = this.#part(".content").textContent;
    const reasoning = this.#part(".reasoning p").textContent;
    const calls = this.#wholeCalls.map(({ id, name, text }) => ({ id, type: "function", function: { name, arguments: text } }));
    if (!content && !reasoning && !calls.length) return null;
    return { role: "assistant", content, ...(reasoning && { reasoning }), ...(calls.length && { tool_calls: calls }) };
  }

  // Once each call has a result, Enter hands them to `send` as tool messages.
  askForResults(send) {
    const inputs = this.#wholeCalls.map((call) => $("input", call.element));
    for (const input of inputs) {
      input.hidden = false;
      input.onkeydown = ({ key, isComposing }) => {
        if (key !== "Enter" || isComposing) return;
        const empty = inputs.find((other) => !other.value);
        if (empty) empty.focus();
        else send(this.#wholeCalls.map(({ id }, i) => ({ role: "tool", tool_call_id: id, content: inputs[i].value })));
      };
    }
  }
}
