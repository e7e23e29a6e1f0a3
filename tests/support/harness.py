"""Start the real server on loopback, and read its replies as a strict client would."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
LASTWORD = str(Path(sys.executable).with_name("lastword"))


@dataclass
class Reply:
    """One choice. Two are equal when all that the contract promises of both modes is equal."""

    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # name, arguments
    logprobs: list = field(default_factory=list)
    token_ids: list = field(default_factory=list)
    finish: str | None = None
    cause: str | None = None
    stop_reason: str | int | None = None
    tokens: int | None = None  # these three and cached_tokens are of the whole request
    prompt_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = field(default=None, compare=False)
    chunks: int = field(default=0, compare=False, repr=False)

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class Refused(Exception):
    def __init__(self, response):
        super().__init__(f"HTTP {response.status_code}: {response.text[:300]}")
        self.status, self.headers, self.error = response.status_code, response.headers, response.json()["error"]


class Interrupted(Exception):
    """A stream ended in an error frame."""

    def __init__(self, error):
        super().__init__(error)
        self.error = error


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None
    log_path: Path | None = None
    key: str | None = None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def request(self, method, path, key=None, headers=None, timeout=60, **options):
        secret = key or self.key
        headers = ({"Authorization": f"Bearer {secret}"} if secret else {}) | (headers or {})
        return requests.request(method, self.url + path, headers=headers, timeout=timeout, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body, **options):
        """Raises Refused unless the status is 200. Read or close what it returns."""
        response = self.request("POST", path, json=body, stream=True, **options)
        if response.status_code != 200:
            raise Refused(response)
        return response

    def ask_all(self, body, stream=False, **options):
        """One Reply for each choice of a chat or a completion. A stream that breaks the protocol fails the test."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        mode = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        replies, usages = {}, []
        with self.post(path, body | mode, **options) as response:
            for chunk in sse_chunks(response) if stream else [response.json()]:
                assert not usages, "a chunk came after the usage"
                for choice in chunk["choices"]:
                    _absorb(replies.setdefault(choice["index"], Reply()), choice)
                usages += [chunk["usage"]] if chunk.get("usage") else []
        (usage,) = usages
        for reply in replies.values():
            assert reply.finish, "a choice has no finish_reason"
            reply.tokens, reply.prompt_tokens = usage["completion_tokens"], usage["prompt_tokens"]
            reply.reasoning_tokens = usage["completion_tokens_details"]["reasoning_tokens"]
            reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        return [replies[index] for index in range(len(replies))]

    def ask(self, body, stream=False, **options):
        (reply,) = self.ask_all(body, stream, **options)
        return reply

    def both(self, body, **expected):
        """Ask whole and streamed; the two must be equal, and as expected."""
        if re.search(r'"(tool_choice|strict|response_format|structured_outputs)"', json.dumps(body)):
            unseeded = self.ask(body)  # as users send it, and so with drafts
            assert {name: getattr(unseeded, name) for name in expected} == expected
            # A grammar can take a puppet off its script, to where only the same draws give the same tokens.
            body = {"seed": 0} | body
        whole = self.ask(body)
        assert self.ask(body, stream=True) == whole
        assert {name: getattr(whole, name) for name in expected} == expected
        return whole

    def sweep(self, body, finish):
        """Cut the reply at every budget. Each cut is the same in both modes, says `length`, and is a prefix."""
        full = self.both(body, finish=finish)
        for budget in range(1, full.tokens):
            cut = self.both(body | {"max_tokens": budget}, finish="length", cause="max_tokens", tokens=budget)
            assert len(cut.calls) <= len(full.calls)
            pairs = [(cut.reasoning, full.reasoning), (cut.content, full.content)]
            pairs += [
                pair
                for ours, final in zip(cut.calls, full.calls, strict=False)
                for pair in zip(ours, final, strict=True)
            ]
            for part, final in pairs:
                assert final.startswith(part.rstrip()), f"max_tokens={budget}"
        assert self.both(body | {"max_tokens": full.tokens}) == full
        return full

    def workers(self):
        return self.get("/status").json()["workers"]

    def counted(self, name):
        """By all replicas together."""
        return sum(worker[name] for worker in self.workers())

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def sse_chunks(response):
    done = False
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data:"):
            assert not done, "data after [DONE]"
            done = line[5:].strip() == b"[DONE]"
            if not done:
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise Interrupted(chunk["error"])
                yield chunk
    assert done, "the stream ended without [DONE]"


def _absorb(reply, choice):
    assert reply.finish is None, "a chunk came after finish_reason"
    message = choice.get("delta") or choice.get("message") or {}
    assert message.get("reasoning_content") == message.get("reasoning")
    if "delta" in choice:
        assert sum(bool(message.get(kind)) for kind in ("content", "reasoning", "tool_calls")) <= 1
        assert ("role" in message) == (reply.chunks == 0)
    reply.content += message.get("content") or choice.get("text") or ""
    reply.reasoning += message.get("reasoning") or ""
    for call in message.get("tool_calls") or []:
        index, function = call.get("index", len(reply.calls)), call["function"]
        is_new = index == len(reply.calls)
        assert ("id" in call) == ("type" in call) == ("name" in function) == is_new
        if is_new:
            reply.calls.append((function["name"], ""))
        reply.calls[index] = (reply.calls[index][0], reply.calls[index][1] + function["arguments"])
    if logprobs := choice.get("logprobs"):
        by_token = (dict(zip(logprobs, row, strict=True)) for row in zip(*logprobs.values(), strict=True))
        reply.logprobs += logprobs.get("content", by_token)
    reply.token_ids += choice.get("token_ids", [])
    reply.finish, reply.cause, reply.stop_reason = map(choice.get, ("finish_reason", "finish_cause", "stop_reason"))
    reply.chunks += 1


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment(extra=None):
    return {name: value for name, value in os.environ.items() if not name.startswith("LASTWORD_")} | (extra or {})


def wait_until(condition, seconds=30):
    """Returns the condition's first true value. The limit only keeps a failing test from hanging."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.02)
    return value


@contextmanager
def serving(*arguments, env=None, key=None, port=None, command=None, probe="/ready"):
    """Run `lastword serve` with `arguments`, or else `command`, until the block ends."""
    port = port or free_port()
    command = command or [LASTWORD, "serve", *map(str, arguments)]
    environment = clean_environment({"LASTWORD_PORT": str(port)} | (env or {}))
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("wb") as log:
        environment["TMPDIR"] = folder
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=ROOT, start_new_session=True)
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name), key)

        def is_up():
            assert process.poll() is None, f"the server ended:\n{server.log}"
            with suppress(requests.ConnectionError):
                return server.get(probe).ok

        try:
            wait_until(is_up, 300)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the group that this started, and nothing else
            process.wait()


def processes_of(server):
    """Every live process of the server's own group, whoever its parent now is."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == server.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
