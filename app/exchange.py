"""One HTTP request from arrival to its log line: its job, its events, and all that must be given back."""

import logging
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from queue import Empty
from typing import Any, TypeVar

import orjson
from flask import Request, g

from app import metrics
from app.keys import ANONYMOUS
from app.service import Service
from workers.errors import RequestError, interrupted, unavailable
from workers.messages import Event, Failed, Job, Started, Task, Tokens, Vectors
from workers.pool.pool import Call

log = logging.getLogger("lastword.requests")
R = TypeVar("R", Tokens, Vectors)
CLIENT_LEFT = 499  # nginx's number for it; it only ever reaches the log
_SANE_REQUEST_ID = re.compile(r"[\x21-\x7e]{1,200}")
_DEADLINE_GRACE_SECONDS = 15
_QUIET_PATHS = ("/health", "/ready", "/metrics", "/status")


def current_exchange() -> "Exchange":
    exchange: Exchange = g.exchange
    return exchange


class Exchange:
    def __init__(self, service: Service, request: Request) -> None:
        self.service, self.key, self.model = service, ANONYMOUS, ""
        self.arrived = time.monotonic()
        sent_id = request.headers.get("X-Request-ID", "")
        self.request_id = sent_id if _SANE_REQUEST_ID.fullmatch(sent_id) else f"req_{secrets.token_hex(12)}"
        self.error: RequestError | None = None
        self.notes: dict[str, Any] = {}  # for the log line; never a user's text
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.is_finished = False  # the job has ended of its own accord
        self.socket: socket.socket = request.environ["gunicorn.socket"]
        self._route = request.url_rule.rule if request.url_rule else "unknown"
        self._method = request.method
        self._call: Call | None = None
        self._cleanup = ExitStack()

    def admit(self) -> None:
        """Take a thread's place and a seat of the caller's, before the body is read."""
        self._cleanup.callback(self.service.seats.take(self.key))
        if not self.service.places.acquire(blocking=False):
            raise unavailable("The server has as many requests open as it can hold.", "too_many_open_requests")
        self._cleanup.callback(self.service.places.release)

    def submit(self, model: str | None, task: Task, streamed: bool = False) -> None:
        service, settings = self.service, self.service.settings
        self.model = service.resolve_model(model)
        deadline = self.arrived + settings.request_timeout
        start_by = min(time.monotonic() + settings.max_queue_seconds, deadline)
        job = Job(
            service.pool.new_job_id(),
            task,
            self.arrived,
            start_by,
            deadline,
            self.key.name,
            self.key.priority,
            streamed,
        )
        call = self._call = Call(job, self.model)
        left = Failed(job.id, RequestError("The client left.", code="client_left", status=CLIENT_LEFT))

        def on_disconnect() -> None:
            service.pool.release(call, finished=False)
            call.inbox.put(left)

        service.pool.submit(call)
        self._cleanup.callback(lambda: service.pool.release(call, self.is_finished))
        service.disconnects.watch(descriptor := self.socket.fileno(), on_disconnect)
        self._cleanup.callback(service.disconnects.forget, descriptor)

    def events(self) -> Iterator[list[Event]]:
        """All that has arrived each time, or nothing after a silence. Raises RequestError if the job fails."""
        assert self._call
        inbox, job = self._call.inbox, self._call.job
        while True:
            try:
                events = [inbox.get(timeout=self.service.settings.keepalive_interval)]
            except Empty:
                if time.monotonic() > job.deadline + _DEADLINE_GRACE_SECONDS:
                    raise interrupted("The model worker did not answer in time.", "worker_frozen") from None
                yield []
                continue
            while type(events[-1]) is not Failed and not inbox.empty():
                events.append(inbox.get_nowait())
            if type(first := events[0]) is Started:
                self.prompt_tokens = first.prompt_tokens
                self.notes["prepare_seconds"] = round(first.prepare_seconds, 4)
                self.notes["queue_seconds"] = round(waited := time.monotonic() - self.arrived, 4)
                metrics.QUEUE_TIME.labels(self.model).observe(waited)
            if type(last := events[-1]) is Failed:
                if events[:-1]:
                    yield events[:-1]
                raise last.error
            yield events

    def result(self, kind: type[R]) -> R:
        """For jobs that answer with one event."""
        found = next(event for events in self.events() for event in events if isinstance(event, kind))
        self.is_finished = True
        return found

    def release(self) -> None:
        """Do this before the last byte goes out, so that a caller who sends again at once finds its seat free."""
        self._cleanup.close()

    def close(self, status: int) -> None:
        self.release()
        seconds = time.monotonic() - self.arrived
        code = self.error.code if self.error else None
        if self._call and not self.is_finished and not self.error:  # a write failed or stalled
            code = "client_left"
        outcome = CLIENT_LEFT if code == "client_left" else self.error.status if self.error else status
        is_quiet = self._route in _QUIET_PATHS and outcome in (200, 503)
        if not is_quiet:
            metrics.record_request(self, outcome, code, seconds)
        level = logging.DEBUG if is_quiet else logging.WARNING if outcome == 500 else logging.INFO
        if log.isEnabledFor(level):
            line = {"time": datetime.now(UTC), "request_id": self.request_id, "key": self.key.name}
            line |= {"method": self._method, "route": self._route, "status": outcome, "seconds": round(seconds, 4)}
            line |= {"error": code} if code else {}
            if self._call:
                line |= {"model": self.model, "prompt_tokens": self.prompt_tokens, "cached_tokens": self.cached_tokens}
                line |= {"completion_tokens": self.completion_tokens}
                line |= {"replica": self._call.link.plan.replica} if self._call.link else {}
            log.log(level, "%s", orjson.dumps(line | self.notes).decode())
