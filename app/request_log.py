"""What is known about one request, and the line of JSON that it leaves in the log."""

import logging
import re
import secrets
import time
from datetime import UTC, datetime
from typing import Any

import orjson
from flask import Request

from app.keys import ANONYMOUS
from workers.errors import RequestError

log = logging.getLogger("lastword.requests")
_CLIENT_LEFT = 499  # nginx's number for it, which is no status to send
_SANE_REQUEST_ID = re.compile(r"[\x21-\x7e]{1,200}")
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?:-|$)")
_QUIET_ROUTES = ("/health", "/ready", "/metrics", "/status")


class RequestLog:
    def __init__(self, request: Request) -> None:
        self.arrived = time.monotonic()
        sent_id = request.environ.get("HTTP_X_REQUEST_ID", "")
        self.request_id = sent_id if _SANE_REQUEST_ID.fullmatch(sent_id) else f"req_{secrets.token_hex(12)}"
        self.method, self.route = request.method, request.url_rule.rule if request.url_rule else "unknown"
        self.key_name = ANONYMOUS.name
        self.model = ""  # a served model; or, until there is a job, whatever name was asked for
        self.status, self.seconds = 0, 0.0
        self.error: RequestError | None = None
        self.has_job = False
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.prefill_seconds = self.preempted_seconds = 0.0
        self.notes: dict[str, Any] = {}  # more fields for the line; never a prompt or a reply
        if trace := _TRACEPARENT.match(request.environ.get("HTTP_TRACEPARENT", "")):
            self.notes["trace_id"] = trace[1]

    @property
    def is_routine(self) -> bool:
        """A probe or a scrape."""
        return self.route in _QUIET_ROUTES and self.status in (200, 503)

    def write(self, sent_status: int) -> None:
        """The status is how the request really ended, which a stream's 200 does not say."""
        error, self.seconds = self.error, time.monotonic() - self.arrived
        self.status = sent_status if not error else _CLIENT_LEFT if error.code == "client_left" else error.status
        level = logging.DEBUG if self.is_routine else logging.WARNING if self.status == 500 else logging.INFO
        if not log.isEnabledFor(level):
            return
        line = {"time": datetime.now(UTC), "request_id": self.request_id, "key": self.key_name}
        line |= {"method": self.method, "route": self.route, "status": self.status, "seconds": round(self.seconds, 4)}
        if error:
            line |= {"error": error.code} | ({"param": error.param} if error.param else {})
        if self.model:
            line["model"] = self.model
        if self.has_job:
            line |= {"prompt_tokens": self.prompt_tokens, "cached_tokens": self.cached_tokens}
            line["completion_tokens"] = self.completion_tokens
        if self.completion_tokens or self.prefill_seconds:
            line["prefill_seconds"] = round(self.prefill_seconds, 4)
            line["preempted_seconds"] = round(self.preempted_seconds, 4)
        log.log(level, "%s", orjson.dumps(line | self.notes).decode())
