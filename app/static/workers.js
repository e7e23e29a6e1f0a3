// The live view of workers, queue and cache.

import { $, count, fromTemplate } from "./dom.js";

export function workerCard(worker) {
  const card = fromTemplate("worker");
  const place = worker.gpus.length ? count(worker.gpus.length, "GPU") : count(worker.threads, "CPU thread");
  const restarts = worker.restarts ? ` · ${count(worker.restarts, "restart")}` : "";
  const share = (tokens) => `${Math.round((100 * tokens) / worker.cache_tokens)}%`;
  const [used, kept] = [worker.active_cache_tokens, worker.filled_cache_tokens].map(share);
  card.classList.toggle("down", !worker.up);
  $("strong", card).textContent = `${worker.model} #${worker.replica}`;
  $(".hint", card).textContent = `${place} · context of ${count(worker.context_length, "token")}${restarts}`;
  $(".queue", card).textContent = worker.up ? `${worker.running} running · ${worker.waiting} waiting` : "Not answering";
  $(".cache", card).textContent = `Cache: ${used} in use, ${kept} filled`;
  $(".used", card).style.width = used;
  $(".kept", card).style.width = kept;
  $(".bar", card).hidden = $(".cache", card).hidden = worker.task !== "generate";
  return card;
}
