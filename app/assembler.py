"""The one assembler. It folds a job's events into a Reply, and an API's Wire spells that as SSE or as JSON.

Both modes take the same events through the same fold, so a joined stream equals the whole reply.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from flask import Response

from app import metrics, reply_size
from app.checked import check_schemas
from app.context import RequestContext, current_context
from app.json_output import json_response
from app.request_log import RequestLog
from workers.errors import RequestError
from workers.messages import Delta, Ending, Generate, Json, Kind, Started
from workers.pool.handle import JobHandle

_KEEPALIVE = b": keep-alive\n\n"
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_WRITE_BYTES = 1 << 16  # so that a reader who lags is not caught up with one huge copy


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

    @property
    def unchecked(self) -> list[tuple[str, str]]:
        """What a finished choice has still to have checked against its schemas."""
        if not self.ending or (prefill := self.ending.check_after) is None:
            return []
        return [(call.name, call.text) for call in self.calls] or [("", prefill + self.text_of(Kind.TEXT))]

    def absorb(self, delta: Delta) -> list[Change]:
        self.deltas += 1
        self.token_ids += delta.token_ids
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
    is_streamed: bool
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

    def absorb_logprobs(self, choice: Choice, delta: Delta) -> None:
        """Keep them, in this API's spelling, for the next frames or the whole reply. No one else does."""
        raise NotImplementedError

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def frames(self, choice: Choice, changes: list[Change], delta: Delta) -> Iterable[bytes]:
        """For one Delta, which `choice` has already absorbed. `choice.deltas` is 1 for its first."""

    @abstractmethod
    def last_frames(self) -> Iterable[bytes]: ...

    @abstractmethod
    def error_frames(self, error: RequestError) -> Iterable[bytes]: ...


def generate(model: str | None, task: Generate, wire: Wire, stream: bool) -> Response:
    context = current_context()
    service = context.service
    facts = service.facts(service.resolve_model(model))
    task = task.with_defaults(facts.sampling)
    if task.logprobs is not None or task.return_token_ids or task.echo:
        reply_size.check_before_start(task, facts.context_length)
    handle = context.submit(model, task, stream)
    wire.reply = Reply(task, handle.model, [Choice(index) for index in range(task.n * len(task.prompts))], stream)
    writes = _assemble(context, handle, wire)
    # Nothing is sent before the first token, so that a refusal or an early failure has a real status.
    first = next(writes)
    if not stream:
        return json_response(wire.whole())
    return Response(_stream(context, wire, first, writes), content_type="text/event-stream", headers=_STREAM_HEADERS)


def _stream(context: RequestContext, wire: Wire, first: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    yield first
    try:
        yield from rest
    except RequestError as error:
        context.log.error, last = error, b"".join(wire.error_frames(error))
        context.before_last_write(len(last))
        yield last


def _assemble(context: RequestContext, handle: JobHandle, wire: Wire) -> Iterator[bytes]:
    """Yields what a stream writes, which is whatever has gathered each time. For a whole reply it yields at the end."""
    reply, stream, keepalive = wire.reply, wire.reply.is_streamed, context.service.settings.keepalive_interval
    unfinished, written_at = len(reply.choices), time.monotonic()
    timing, unwritten = _Timing(context.log), bytearray()
    for event in handle.events(keepalive):
        if type(event) is Started:
            reply.prompt_tokens, reply.prompt_token_ids = event.prompt_tokens, event.prompt_token_ids
            reply_size.check(reply.task, reply.prompt_tokens, 0)
        elif type(event) is Delta:
            choice = reply.choices[event.choice]
            timing.note(choice, event)
            changes = choice.absorb(event)
            context.log.completion_tokens = reply.completion_tokens = reply.completion_tokens + len(event.token_ids)
            if event.logprobs:
                reply_size.check(reply.task, reply.prompt_tokens, reply.completion_tokens)
                wire.absorb_logprobs(choice, event)
            unfinished -= event.ending is not None
            if event.ending and (stream or not unfinished):  # a whole reply's choices share one check
                ended = [choice] if stream else reply.choices
                check_schemas(reply.task, (text for each in ended for text in each.unchecked))
            if stream:
                for frame in wire.frames(choice, changes, event):
                    unwritten += frame
            if not unfinished:
                break
        if event is None or len(unwritten) > _WRITE_BYTES:
            now = time.monotonic()
            if unwritten or (stream and reply.prompt_tokens and now - written_at >= keepalive):
                yield bytes(unwritten) or _KEEPALIVE
                written_at, unwritten = now, bytearray()
    handle.is_finished = True
    _conclude(context.log, reply)
    last = b"".join([unwritten, *wire.last_frames()]) if stream else b""
    if stream:
        context.before_last_write(len(last))
    yield last


class _Timing:
    """Where a reply's time goes, for the metrics and the log. Of several choices, the log has the slowest."""

    def __init__(self, log: RequestLog) -> None:
        self._log, self._between_tokens = log, metrics.TIME_BETWEEN_TOKENS.labels(log.model)

    def note(self, choice: Choice, delta: Delta) -> None:
        """Call this before `choice` absorbs `delta`."""
        log, now = self._log, time.monotonic()
        if delta.token_ids and not log.completion_tokens:
            log.notes["first_token_seconds"] = round(now - log.arrived, 4)
            metrics.TIME_TO_FIRST_TOKEN.labels(log.model).observe(now - log.arrived)
        elif delta.token_ids and choice.token_ids:
            self._between_tokens.observe((now - choice.heard_at) / len(delta.token_ids))
        choice.heard_at = now
        if delta.prefill_seconds > log.prefill_seconds:
            log.prefill_seconds = delta.prefill_seconds
        if delta.preempted_seconds > log.preempted_seconds:
            log.preempted_seconds = delta.preempted_seconds


def _conclude(log: RequestLog, reply: Reply) -> None:
    log.cached_tokens = reply.cached_tokens
    endings = [choice.ending for choice in reply.choices if choice.ending]
    log.notes["finish_cause"] = ",".join(sorted({ending.cause for ending in endings}))
    for choice, ending in zip(reply.choices, endings, strict=True):
        metrics.FINISHED.labels(reply.model, ending.finish_reason).inc()
        metrics.ENDINGS.labels(reply.model, ending.cause).inc()
        if choice.reasoning_tokens and all(block.kind is Kind.REASONING for block in choice.blocks):
            metrics.REASONING_ONLY.labels(reply.model).inc()
