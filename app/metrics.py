"""Prometheus metrics, under vLLM's names where it has one.

HTTP processes count into shared files. What the workers count arrives with their events, and is read at a scrape.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from app.request_log import RequestLog
from workers.pool.link import Link

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKENS = (1, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)
_MODEL = ["model_name"]


def _seconds(name: str, meaning: str) -> Histogram:
    return Histogram(f"vllm:{name}_seconds", meaning, _MODEL, buckets=_SECONDS)


TIME_TO_FIRST_TOKEN = _seconds("time_to_first_token", "From arrival to the first token.")
TIME_BETWEEN_TOKENS = _seconds("inter_token_latency", "Between a choice's events, divided by the tokens in them.")
QUEUE_TIME = _seconds("request_queue_time", "From arrival to the start of work.")
FINISHED = Counter("vllm:request_success", "Choices that ended.", [*_MODEL, "finished_reason"])
ENDINGS = Counter("lastword_endings", "Choices that ended, by the policy's cause.", [*_MODEL, "cause"])
REASONING_ONLY = Counter("lastword_reasoning_only_replies", "Choices with reasoning and no answer or call.", _MODEL)
_LATENCY = _seconds("e2e_request_latency", "From arrival to the end of a reply.")
_PROMPT_SIZE = Histogram("vllm:request_prompt_tokens", "Prompt tokens of a request.", _MODEL, buckets=_TOKENS)
_REPLY_SIZE = Histogram("vllm:request_generation_tokens", "Generated tokens of a request.", _MODEL, buckets=_TOKENS)
_PROMPT_TOKENS = Counter("vllm:prompt_tokens", "Prompt tokens of started requests.", _MODEL)
_GENERATED_TOKENS = Counter("vllm:generation_tokens", "Generated tokens.", _MODEL)
_CACHE_QUERIES = Counter("vllm:prefix_cache_queries", "Prompt tokens looked for in the cache.", _MODEL)
_CACHE_HITS = Counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache.", _MODEL)
_REFUSALS = Counter("lastword_refusals", "Requests refused before any work.", ["reason"])
_INTERRUPTIONS = Counter("lastword_interruptions", "Requests that ended in an error or a disconnect.", ["reason"])
_KEY_REQUESTS = Counter("lastword_key_requests", "Requests of each key.", ["key", "status"])
_KEY_TOKENS = Counter("lastword_key_tokens", "Tokens of each key.", ["key", "kind"])


def open_files(model: str) -> None:
    """Counting for the first time opens a file, which must not be left to a request: it may be impossible by then."""
    QUEUE_TIME.labels(model)
    _PROMPT_TOKENS.labels(model)


def record_request(request: RequestLog) -> None:
    key, model, status = request.key_name, request.model, request.status
    error_code = request.error.code if request.error else None
    _KEY_REQUESTS.labels(key, status).inc()
    if error_code:
        (_INTERRUPTIONS if status in (499, 500) or request.prompt_tokens else _REFUSALS).labels(error_code).inc()
    if not request.prompt_tokens:
        return
    for counter in (_PROMPT_TOKENS.labels(model), _CACHE_QUERIES.labels(model), _KEY_TOKENS.labels(key, "prompt")):
        counter.inc(request.prompt_tokens)
    for counter in (_GENERATED_TOKENS.labels(model), _KEY_TOKENS.labels(key, "completion")):
        counter.inc(request.completion_tokens)
    _CACHE_HITS.labels(model).inc(request.cached_tokens)
    if not error_code:
        _LATENCY.labels(model).observe(request.seconds)
        _PROMPT_SIZE.labels(model).observe(request.prompt_tokens)
        _REPLY_SIZE.labels(model).observe(request.completion_tokens)


_WORKER_SERIES = (
    (GaugeMetricFamily, "vllm:num_requests_running", "Choices being generated.", "running"),
    (GaugeMetricFamily, "vllm:num_requests_waiting", "Requests that have not started.", "waiting"),
    (GaugeMetricFamily, "vllm:kv_cache_usage_perc", "The share of the cache that running choices hold.", "cache_usage"),
    (GaugeMetricFamily, "lastword_worker_up", "1 while the worker answers.", "up"),
    (CounterMetricFamily, "vllm:num_preemptions", "Choices set aside, to be resumed.", "preemptions"),
    (CounterMetricFamily, "vllm:spec_decode_num_draft_tokens", "Tokens guessed.", "drafted_tokens"),
    (CounterMetricFamily, "vllm:spec_decode_num_accepted_tokens", "Guessed tokens that held.", "accepted_tokens"),
    (CounterMetricFamily, "lastword_worker_restarts", "Times that the worker was replaced.", "restarts"),
)


def worker_state(link: Link) -> dict[str, float]:
    assert link.ready  # the server listens only once every worker has been ready
    usage = link.load.active_cache_tokens / link.ready.facts.cache_tokens
    return link.load._asdict() | {"cache_usage": usage, "up": link.is_responsive, "restarts": link.ready.restarts}


class _Everything(Collector):
    def __init__(self, links: list[Link]) -> None:
        self._links = links

    def collect(self) -> Iterator[Metric]:
        # A file is empty until its process first counts.
        files = [str(file) for file in Path(os.environ["PROMETHEUS_MULTIPROC_DIR"]).glob("*.db") if file.stat().st_size]
        yield from MultiProcessCollector.merge(files)  # type: ignore[no-untyped-call]
        states = [([link.plan.name, str(link.plan.replica)], worker_state(link)) for link in self._links]
        for kind, name, meaning, field in _WORKER_SERIES:
            family = kind(name, meaning, labels=[*_MODEL, "engine"])
            for labels, state in states:
                family.add_metric(labels, state[field])
            yield family


def scrape(links: list[Link]) -> bytes:
    return generate_latest(_Everything(links))
