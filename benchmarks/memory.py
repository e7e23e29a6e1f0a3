"""Resident memory of each process, over many requests of many kinds."""

import random
import re

import psutil

from benchmarks.client import Client
from benchmarks.rows import SAMPLED, chat, prose, ticket_schema
from tests.support.harness import serving
from workers.settings import DEFAULT_MODEL

_BATCH = 500


def _body(rng, number):
    body = chat(rng.choice(prose(rng, 8).split()), 2) | {"cache_salt": str(number % 3)}
    if number % 50 == 0:  # a new grammar each time
        schema = ticket_schema(rng) | {"title": str(number)}
        return body | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    extras = [{}, {"logprobs": True, "top_logprobs": 3}, {"stop": [f"§{number}"]}, SAMPLED | {"top_k": 0}]
    return body | extras[number % len(extras)]


def measure(requests):
    rng = random.Random(0)
    with serving(DEFAULT_MODEL, "--log-level", "debug") as server:
        # The last context that llama.cpp reports is the one in use.
        sizes = dict(re.findall(r"(\w+ +(?:model|KV|output|compute)) buffer size += +([\d.]+) MiB", server.log))
        print("llama.cpp's buffers, MiB:", sizes, f"in all {sum(map(float, sizes.values())):.0f}")
    with serving(DEFAULT_MODEL) as server:
        children = psutil.Process(server.process.pid).children()
        (http,) = (child for child in children if "serve" in child.cmdline())
        worker = psutil.Process(server.workers()[0]["pid"])
        print("| Requests | HTTP process, MiB | Model worker, MiB |\n| --- | --- | --- |")
        for done in range(0, requests + 1, _BATCH):
            print(f"| {done} | {http.memory_info().rss >> 20} | {worker.memory_info().rss >> 20} |", flush=True)
            if done < requests:
                Client(server).timed([_body(rng, done + number) for number in range(_BATCH)], 32)
