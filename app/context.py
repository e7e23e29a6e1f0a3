"""One HTTP request from arrival to its last byte, and all that it must give back."""

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from flask import Request, g

from app import metrics
from app.keys import ANONYMOUS
from app.request_log import RequestLog
from app.service import Service
from app.slots import no_slot
from workers.errors import RequestError
from workers.messages import Job, Started, Task
from workers.pool.handle import JobHandle

_QUICK_WRITE_BYTES = 1 << 16  # the kernel takes this much without waiting for the client


def current_context() -> "RequestContext":
    context: RequestContext = g.context
    return context


class RequestContext:
    def __init__(self, service: Service, request: Request) -> None:
        self.service, self.key, self.log = service, ANONYMOUS, RequestLog(request)
        self.uploading_since: float | None = None
        self._socket: socket.socket = request.environ["gunicorn.socket"]
        self._handle: JobHandle | None = None
        self._is_displaced, self._body_bytes = False, 0
        self._cleanup = ExitStack()

    def admit(self, read_body: Callable[[], bytes]) -> bytes:
        """Count the request against its key and this process, and only then read its body."""
        self._cleanup.callback(self.service.key_limits.take(self.key))
        self.uploading_since = self.log.arrived
        self.service.slots.take(self)
        self._cleanup.callback(self.service.slots.give_back, self)
        try:
            self._body_bytes = len(body := read_body())
            return body
        finally:
            self.uploading_since = None
            if self._is_displaced:
                raise no_slot()

    @property
    def is_queued(self) -> bool:
        return self._handle is not None and not self._handle.has_started

    def displace(self) -> None:
        """From another thread: end with 503, unless the job starts first."""
        self._is_displaced = True  # before the look at the upload, which `admit` does in the other order
        if self.uploading_since is not None:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RD)  # a TLS socket's own method would drop TLS
        elif self._handle:
            self.service.pool.withdraw(self._handle, no_slot())

    def submit(self, model: str | None, task: Task, streamed: bool = False) -> JobHandle:
        service, settings, log, key = self.service, self.service.settings, self.log, self.key
        log.model = service.resolve_model(model)
        deadline = log.arrived + settings.request_timeout
        start_by = min(time.monotonic() + settings.max_queue_seconds, deadline)
        job_id, size = service.pool.new_job_id(), self._body_bytes
        job = Job(job_id, task, log.arrived, start_by, deadline, key.name, key.priority, streamed, size)

        def note_start(started: Started) -> None:
            waited, log.prompt_tokens = time.monotonic() - log.arrived, started.prompt_tokens
            log.notes.update(queue_seconds=round(waited, 4), prepare_seconds=round(started.prepare_seconds, 4))
            metrics.QUEUE_TIME.labels(log.model).observe(waited)

        handle = JobHandle(job, log.model, note_start)
        service.pool.submit(handle)
        self._handle, log.has_job = handle, True
        self._cleanup.callback(service.pool.release, handle)
        descriptor = self._socket.fileno()
        service.disconnects.watch(descriptor, lambda: service.pool.fail(handle, _client_left()))
        self._cleanup.callback(service.disconnects.forget, descriptor)
        return handle

    def before_last_write(self, size: int) -> None:
        """A caller who sends again at once must find room. One who may be slow to read goes on being counted."""
        if self._handle:
            self.service.pool.release(self._handle)
        if size <= _QUICK_WRITE_BYTES:
            self._cleanup.close()

    def close(self, sent_status: int) -> None:
        self._cleanup.close()
        log, handle = self.log, self._handle
        if handle and handle.link:
            log.notes["replica"] = handle.link.plan.replica
        if handle and not handle.is_finished and not log.error:  # a write failed or stalled
            log.error = _client_left()
        log.write(sent_status)
        if not log.is_routine:
            metrics.record_request(log)


def _client_left() -> RequestError:
    """Only a client that has closed its sending side alone is still there to read this."""
    message = "The client closed its side of the connection, which cancels the request. Keep it open until the reply."
    return RequestError(message, code="client_left")
