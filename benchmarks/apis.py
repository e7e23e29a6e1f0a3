"""The same streamed work through each API."""

import random
import statistics

from benchmarks.client import in_parallel
from benchmarks.rows import SAMPLED, prose
from tests.support.harness import serving
from workers.settings import DEFAULT_MODEL

_TOKENS = 48
_BODIES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": _TOKENS},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": _TOKENS},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": _TOKENS},
}


def _rate(server, path, texts, clients, salt):
    bodies = [_BODIES[path](text) | SAMPLED | {"stream": True, "cache_salt": salt} for text in texts]
    return len(texts) * _TOKENS / in_parallel(lambda body: server.post(path, body).content, bodies, clients)[1]


def measure(rounds):
    rng, paths = random.Random(0), list(_BODIES)
    print("| Clients | API | tokens/s | Ratio to chat |\n| --- | --- | --- | --- |")
    with serving(DEFAULT_MODEL) as server:
        for clients in (1, 8):
            rates = {path: [] for path in paths}
            for turn in range(rounds):
                texts = [prose(rng, 20) for _ in range(max(2, clients))]
                for path in paths[:: -1 if turn % 2 else 1]:
                    rates[path].append(_rate(server, path, texts, clients, f"{path} {turn} {clients}"))
            for path, found in rates.items():
                ratio = statistics.median(a / b for a, b in zip(found, rates[paths[0]], strict=True))
                print(f"| {clients} | `{path}` | {statistics.median(found):.0f} | {ratio:.2f} |")
