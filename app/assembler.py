"""The one assembler. It folds a job's events into a Reply, and an API's Wire spells that as SSE or as JSON.

Both modes take the same events through the same fold, so a joined stream equals the whole reply.
"""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson
from flask import Response

from app import metrics
from app.exchange import Exchange, current_exchange
from workers.errors import RequestError
from workers.messages import Delta, Ending, Generate, Json, Kind, Logprob, Started

_KEEPALIVE = b": keep-alive\n\n"
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(eq=False)
class Block:
    """A run of reasoning, a run of answer text, or one call, whose text is its arguments."""

    kind: Kind  # REASONING, TEXT or CALL
    index: int  # among the choice's blocks
    call_index: int = 0  # among the choice's calls
    name: str = ""
    uid: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    is_closed_call: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    block: Block
    text: str
    is_new: bool  # the block begins here, and so the one before it has ended


@dataclass
class Choice:
    index: int
    blocks: list[Block] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    ending: Ending | None = None
    deltas: int = 0
    heard_at: float = 0.0

    def text_of(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind is kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind is Kind.CALL]

    def absorb(self, delta: Delta) -> list[Change]:
        self.deltas += 1
        self.token_ids += delta.token_ids
        self.logprobs += delta.logprobs
        self.reasoning_tokens, self.cached_tokens, self.ending = (
            delta.reasoning_tokens,
            delta.cached_tokens,
            delta.ending,
        )
        changes, blocks = [], self.blocks
        for kind, text in delta.parts:
            if kind is Kind.CALL:
                blocks.append(Block(kind, len(blocks), len(self.calls), text))
                changes.append(Change(blocks[-1], "", True))
            elif kind is Kind.CALL_END:
                blocks[-1].is_closed_call = True
            else:
                is_new = kind is not Kind.ARGUMENTS and not (blocks and blocks[-1].kind is kind)
                if is_new:
                    blocks.append(Block(kind, len(blocks)))
                blocks[-1].pieces.append(text)
                changes.append(Change(blocks[-1], text, is_new))
        return changes


@dataclass
class Reply:
    task: Generate
    model: str
    choices: list[Choice]
    uid: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))
    prompt_tokens: int = 0
    prompt_token_ids: tuple[list[int], ...] = ()
    completion_tokens: int = 0

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        """Each prompt is counted once, so its first choice speaks for it."""
        return sum(choice.cached_tokens for choice in self.choices[:: self.task.n])


class Wire(ABC):
    """How one API spells a reply. It decides nothing."""

    reply: Reply  # set before any method is called

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def frames(self, choice: Choice, changes: list[Change], delta: Delta) -> Iterable[bytes]:
        """For one Delta, which `choice` has already absorbed. `choice.deltas` is 1 for its first."""

    @abstractmethod
    def last_frames(self) -> Iterable[bytes]: ...

    @abstractmethod
    def error_frames(self, error: RequestError) -> Iterable[bytes]: ...


def sse(data: Json, event: str = "") -> bytes:
    encoded = orjson.dumps(data)
    if not encoded.isascii():  # some clients split lines at U+2028 or U+0085, or read Latin-1
        encoded = json.dumps(data, separators=(",", ":")).encode()
    return b"event: %s\ndata: %s\n\n" % (event.encode(), encoded) if event else b"data: %s\n\n" % encoded


def json_response(body: object, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, content_type="application/json")


def generate(model: str | None, task: Generate, wire: Wire, stream: bool) -> Response:
    exchange = current_exchange()
    exchange.submit(model, task, stream)
    wire.reply = Reply(task, exchange.model, [Choice(index) for index in range(task.n * len(task.prompts))])
    writes = _assemble(exchange, wire, stream)
    # Nothing is sent before the first token, so that a refusal or an early failure has a real status.
    first = next(writes)
    if not stream:
        return Response(first, content_type="application/json")
    return Response(_stream(exchange, wire, first, writes), content_type="text/event-stream", headers=_STREAM_HEADERS)


def _stream(exchange: Exchange, wire: Wire, first: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    yield first
    try:
        yield from rest
    except RequestError as error:
        exchange.error = error
        exchange.release()
        yield b"".join(wire.error_frames(error))


def _assemble(exchange: Exchange, wire: Wire, stream: bool) -> Iterator[bytes]:
    """Yields what to write: for a stream, whatever has gathered each time; otherwise the whole body, once."""
    reply = wire.reply
    unfinished, written_at = len(reply.choices), time.monotonic()
    between_tokens = metrics.TIME_BETWEEN_TOKENS.labels(reply.model)
    for events in exchange.events():
        frames: list[bytes] = []
        now = time.monotonic()
        for event in events:
            if type(event) is Started:
                reply.prompt_tokens, reply.prompt_token_ids = event.prompt_tokens, event.prompt_token_ids
            elif type(event) is Delta:
                choice = reply.choices[event.choice]
                if not reply.completion_tokens and event.token_ids:
                    exchange.notes["first_token_seconds"] = round(now - exchange.arrived, 4)
                    metrics.TIME_TO_FIRST_TOKEN.labels(reply.model).observe(now - exchange.arrived)
                elif choice.token_ids and event.token_ids:
                    between_tokens.observe((now - choice.heard_at) / len(event.token_ids))
                changes = choice.absorb(event)
                choice.heard_at = now
                for name in ("prefill_seconds", "preempted_seconds"):
                    exchange.notes[name] = max(exchange.notes.get(name, 0), round(getattr(event, name), 4))
                exchange.completion_tokens = reply.completion_tokens = reply.completion_tokens + len(event.token_ids)
                if stream:
                    frames += wire.frames(choice, changes, event)
                unfinished -= event.ending is not None
        if not unfinished:
            _conclude(exchange, reply)
            yield b"".join([*frames, *wire.last_frames()]) if stream else orjson.dumps(wire.whole())
            return
        is_silent = now - written_at >= exchange.service.settings.keepalive_interval
        if frames or (stream and is_silent and reply.prompt_tokens):
            written_at = now
            yield b"".join(frames) or _KEEPALIVE


def _conclude(exchange: Exchange, reply: Reply) -> None:
    exchange.is_finished, exchange.cached_tokens = True, reply.cached_tokens
    exchange.release()
    endings = [choice.ending for choice in reply.choices if choice.ending]
    exchange.notes["finish_cause"] = ",".join(sorted({ending.cause for ending in endings}))
    for choice, ending in zip(reply.choices, endings, strict=True):
        metrics.FINISHED.labels(reply.model, ending.finish_reason).inc()
        metrics.ENDINGS.labels(reply.model, ending.cause).inc()
        if choice.reasoning_tokens and all(block.kind is Kind.REASONING for block in choice.blocks):
            metrics.REASONING_ONLY.labels(reply.model).inc()
