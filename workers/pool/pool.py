"""An HTTP process's view of all model workers: it routes jobs, and moves or fails them when a worker is lost."""

import itertools
import os
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from workers.errors import RequestError, interrupted, shutting_down, unavailable
from workers.messages import Cancel, Event, Failed, Job, QueueBounds, Started, Withdraw
from workers.pool.link import Link
from workers.pool.routing import choose_replica
from workers.pool.run_directory import RunDirectory
from workers.pool.supervisor import elect

_TICK_SECONDS = 0.1


@dataclass(eq=False)
class Call:
    """A job in flight. Its events arrive in `inbox`."""

    job: Job
    model: str
    inbox: SimpleQueue[Event] = field(default_factory=SimpleQueue)
    link: Link | None = None
    started: bool = False
    has_moved: bool = False
    full_links: list[Link] = field(default_factory=list)


class Pool:
    def __init__(self, directory: RunDirectory, bounds: QueueBounds) -> None:
        self.links = [Link(directory, i, bounds, self._deliver, self._rehome) for i in range(len(directory.plans))]
        self._directory = directory
        self._calls: dict[int, Call] = {}
        self._lock = threading.RLock()
        self._ids = itertools.count(os.getpid() << 40)
        self._drain_ends_at: float | None = None

    def start(self) -> None:
        for link in self.links:
            link.start()
        threading.Thread(target=self._watch, name="pool", daemon=True).start()
        give_up = time.monotonic() + 1  # a new HTTP process should not answer its first probe with "not ready"
        while not self.is_ready and time.monotonic() < give_up:
            time.sleep(0.005)

    @property
    def is_draining(self) -> bool:
        return self._drain_ends_at is not None

    @property
    def is_ready(self) -> bool:
        served = {link.plan.name for link in self.links if link.is_responsive}
        return all(link.plan.name in served for link in self.links) and not self._directory.shutdown_deadline()

    def new_job_id(self) -> int:
        return next(self._ids)

    def submit(self, call: Call) -> None:
        with self._lock:
            if self.is_draining:
                raise shutting_down()
            self._calls[call.job.id] = call
            self._route(call)

    def release(self, call: Call, finished: bool) -> None:
        with self._lock:
            if self._calls.pop(call.job.id, None) and call.link and not finished:
                call.link.send(Cancel(call.job.id))

    def _route(self, call: Call) -> bool:
        """Without a worker to go to, the call stays parked until one is back."""
        links = [k for k in self.links if k.plan.name == call.model and k.is_responsive and k not in call.full_links]
        call.link = None
        if links:
            replica = choose_replica(call.job, {link.plan.replica: link.jobs for link in links})
            call.link = next(link for link in links if link.plan.replica == replica)
            call.link.send(call.job)
        return call.link is not None

    def _deliver(self, link: Link, events: list[Event]) -> None:
        for event in events:
            if (call := self._calls.get(event.job_id)) is None:
                continue
            if type(event) is Started:
                call.started = True
            elif type(event) is Failed:
                with self._lock:
                    if event.error.code == "queue_full" and call.job.id in self._calls and not self.is_draining:
                        call.full_links.append(link)
                        if self._route(call):
                            continue
                    self.release(call, finished=True)  # or its worker's death could still move it
            call.inbox.put(event)

    def _rehome(self, link: Link) -> None:
        with self._lock:
            for call in list(self._calls.values()):
                if call.link is link and not link.is_connected:
                    if call.started or call.has_moved:
                        self._fail(call, interrupted("The model worker died during this request.", "worker_died"))
                        continue
                    call.link, call.has_moved = None, True
            self._route_parked()

    def _route_parked(self) -> None:
        now = time.monotonic()
        for call in [call for call in self._calls.values() if call.link is None]:
            if self.is_draining:
                self._fail(call, shutting_down())
            elif now > call.job.start_by:
                self._fail(call, unavailable("No worker for this model came up in time.", "worker_unavailable"))
            else:
                self._route(call)

    def _fail(self, call: Call, error: RequestError) -> None:
        self.release(call, finished=False)
        call.inbox.put(Failed(call.job.id, error))

    def _watch(self) -> None:
        supervisor: subprocess.Popen[bytes] | None = None
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                self._drain()
                self._route_parked()
            if supervisor:
                supervisor.poll()  # so that one of our own children leaves no zombie
            with suppress(OSError):  # out of processes or files for now; the next tick tries again
                supervisor = elect(self._directory) or supervisor

    def _drain(self) -> None:
        if self._drain_ends_at is None and (deadline := self._directory.shutdown_deadline()):
            self._drain_ends_at = deadline
            for call in self._calls.values():
                if call.link and not call.started:
                    call.link.send(Withdraw(call.job.id))
        elif self._drain_ends_at is not None and time.monotonic() > self._drain_ends_at:
            for call in list(self._calls.values()):
                self._fail(call, interrupted("The server shut down during this request.", "shutting_down"))
