"""A light client for any OpenAI-compatible server, which notes when each piece of a reply arrived."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.support.harness import sse_chunks


@dataclass
class Timed:
    content: str = ""
    calls: int = 0
    tokens: int = 0
    seconds: float = 0.0
    arrivals: list = field(default_factory=list)  # of chunks with text, in seconds after sending


class Client:
    def __init__(self, server):
        self.server, self.replies = server, []

    def ask(self, body, stream=True):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        mode = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply, start = Timed(), time.perf_counter()
        with self.server.post(path, body | mode, timeout=600) as response:
            for chunk in sse_chunks(response) if stream else [json.loads(response.content)]:
                for choice in chunk["choices"]:
                    message = choice.get("delta") or choice.get("message") or {}
                    text, calls = message.get("content") or choice.get("text") or "", message.get("tool_calls") or []
                    reply.content += text
                    reply.calls += sum("id" in call for call in calls)
                    if text or calls:
                        reply.arrivals.append(time.perf_counter() - start)
                reply.tokens = max(reply.tokens, (chunk.get("usage") or {}).get("completion_tokens", 0))
        reply.seconds = time.perf_counter() - start
        if body.get("ignore_eos"):  # llama-server reports the usage of one choice, and we report their sum
            assert reply.tokens in (body["max_tokens"], body["max_tokens"] * body.get("n", 1)), "it did other work"
        self.replies.append(reply)
        return reply

    def timed(self, bodies, clients, stream=True):
        return in_parallel(lambda body: self.ask(body, stream), bodies, clients)

    def token_rate(self, bodies, clients, stream=True):
        replies, seconds = self.timed(bodies, clients, stream)
        tokens = sum(reply.tokens for reply in replies)
        assert not stream or 16 * sum(len(reply.arrivals) for reply in replies) > tokens, "it did not stream"
        return tokens / seconds


def in_parallel(function, items, clients):
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        results = list(pool.map(function, items))
    return results, time.perf_counter() - start
