// The conversation, its controls and the key.

import { chatChunks, get, saveKey, savedKey } from "./api.js";
import { $ } from "./dom.js";
import { Reply } from "./reply.js";
import { workerCard } from "./workers.js";

const POLL_MS = 1000;
const EXAMPLE_TOOL = {
  name: "weather",
  description: "Today's weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};
const [chat, message, model, controls, login] = ["#chat", "#message", "#model", "#controls", "#login"].map((id) => $(id));
let history = [];
let running = null; // the AbortController of the reply that is being written

// The request's fields from the controls, or null after pointing at one that is wrong.
function readControls() {
  const { stop, tools } = controls.elements;
  const fields = {};
  for (const input of controls.querySelectorAll("[type=number]")) {
    if (input.value) fields[input.name] = input.valueAsNumber;
  }
  const stops = stop.value.split("\n").filter(Boolean);
  if (stops.length) fields.stop = stops.map((line) => line.replaceAll("\\n", "\n"));
  tools.setCustomValidity("");
  try {
    if (tools.value.trim()) fields.tools = JSON.parse(tools.value);
  } catch (error) {
    tools.setCustomValidity(`This is not JSON: ${error.message}`);
  }
  return controls.reportValidity() ? fields : null;
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
}

// Keeps the end of the chat in view, unless the reader has scrolled away from it.
function following(change) {
  const wasAtEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  change();
  if (wasAtEnd) chat.scrollTop = chat.scrollHeight;
}

async function send(turns) {
  const fields = !running && model.value && readControls();
  if (!fields) return;
  const conversation = history; // "New chat" may replace it meanwhile
  const system = controls.elements.system.value;
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...conversation, ...turns];
  const request = { model: model.value, messages, ...fields };
  const reply = new Reply(request);
  const question = turns[0].role === "user" ? turns[0].content : "";
  const results = [...chat.querySelectorAll(".call input:enabled")];
  for (const input of results) input.disabled = true;
  if (question) {
    chat.append(Object.assign(document.createElement("p"), { className: "question", textContent: question }));
    message.value = "";
  }
  chat.append(reply.element);
  chat.scrollTop = chat.scrollHeight;
  setRunning(new AbortController());
  try {
    for await (const chunk of chatChunks(request, running.signal)) following(() => reply.absorb(chunk));
    following(() => reply.askForResults(send));
  } catch (error) {
    following(() => reply.fail(error));
  }
  if (reply.message) {
    conversation.push(...turns, reply.message);
  } else if (conversation === history) {
    // Nothing was said, so the same turn can be tried again.
    message.value ||= question;
    for (const input of results) input.disabled = false;
  }
  reply.element.ariaBusy = "false";
  setRunning(null);
}

function showModels(models) {
  const names = models.filter(({ task, id, root }) => task === "generate" && id === root).map(({ id }) => id);
  if (names.join() !== Array.from(model.options, ({ value }) => value).join()) {
    model.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  model.hidden = message.disabled = $("#send").disabled = !names.length;
  if (!names.length) $("#welcome").textContent = "This server has no chat model. It serves embeddings or reranking.";
}

function askForKey(error) {
  $(".error", login).textContent = savedKey() ? error.message : "";
  login.showModal();
}

async function refresh() {
  const key = savedKey();
  try {
    const { workers } = await get("status");
    if (!model.value || $("#trouble").textContent) showModels((await get("v1/models")).data);
    $("#workers").replaceChildren(...workers.map(workerCard));
    $("#trouble").textContent = "";
  } catch (error) {
    if (key !== savedKey()) return; // a refusal of the key before this one
    $("#workers").replaceChildren();
    $("#trouble").textContent = error.status ? error.message : "The server cannot be reached.";
    if (error.status === 401 || error.code === "metrics_only_key") askForKey(error);
  }
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  if (message.value.trim()) send([{ role: "user", content: message.value }]);
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
$("#stop").onclick = () => running?.abort();
$("#clear").onclick = () => {
  running?.abort();
  history = [];
  chat.replaceChildren($("#welcome"));
  message.focus();
};
$("#example").onclick = () => {
  controls.elements.tools.value = JSON.stringify([{ type: "function", function: EXAMPLE_TOOL }]);
};
login.onsubmit = (event) => {
  event.preventDefault();
  saveKey(event.target.elements.key.value.trim());
  event.target.reset();
  login.close();
  refresh();
};

while (true) {
  if (!document.hidden && !login.open) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
