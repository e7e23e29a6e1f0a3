"""An HTTP process's view of all model workers: it routes jobs, and moves or fails them when a worker is lost."""

import itertools
import os
import threading
import time
from contextlib import suppress

from workers.errors import RequestError, interrupted, shutting_down, unavailable
from workers.messages import Cancel, Event, Failed, QueueBounds, Started, Withdraw
from workers.pool.election import SupervisorKeeper
from workers.pool.handle import JobHandle
from workers.pool.link import Link
from workers.pool.routing import choose_replica
from workers.pool.run_directory import RunDirectory
from workers.pool.threads import repeat

_TICK_SECONDS = 0.1


class Pool:
    def __init__(self, directory: RunDirectory, bounds: QueueBounds) -> None:
        self.links = [Link(directory, i, bounds, self._deliver, self._rehome) for i in range(len(directory.plans))]
        self._directory = directory
        self._supervisor = SupervisorKeeper(directory, _TICK_SECONDS)
        self._handles: dict[int, JobHandle] = {}
        self._lock = threading.RLock()
        self._ids = itertools.count(os.getpid() << 40)
        self._drain_ends_at: float | None = None

    def start(self) -> None:
        for link in self.links:
            link.start()
        repeat("pool", self._tick, _TICK_SECONDS)
        give_up = time.monotonic() + 1  # a new HTTP process should know every replica before its first request
        while not all(link.is_responsive for link in self.links) and time.monotonic() < give_up:
            time.sleep(0.005)

    @property
    def is_draining(self) -> bool:
        return self._drain_ends_at is not None

    @property
    def is_ready(self) -> bool:
        return not self._unserved() and not self.is_draining

    @property
    def needs_restart(self) -> bool:
        """Whether a model has lost its workers for good."""
        return any(not link.is_connected and link.plan.file.was_overwritten for link in self._unserved())

    def _unserved(self) -> list[Link]:
        served = {link.plan.name for link in self.links if link.is_responsive}
        return [link for link in self.links if link.plan.name not in served]

    def new_job_id(self) -> int:
        return next(self._ids)

    def submit(self, handle: JobHandle) -> None:
        with self._lock:
            if self.is_draining:
                raise shutting_down()
            self._handles[handle.job.id] = handle
            self._route(handle)

    def release(self, handle: JobHandle) -> None:
        """Forget the job, and cancel it unless it has finished."""
        with self._lock:
            if self._handles.pop(handle.job.id, None) and handle.link and not handle.is_finished:
                handle.link.send(Cancel(handle.job.id))

    def fail(self, handle: JobHandle, error: RequestError) -> None:
        self.release(handle)
        handle.fail(error)

    def withdraw(self, handle: JobHandle, refusal: RequestError) -> None:
        """Refuse the job unless it has started, which only its worker can tell."""
        with self._lock:
            handle.withdrawn_for = refusal
            if handle.link is None:
                self.fail(handle, refusal)
            elif not handle.has_started:
                handle.link.send(Withdraw(handle.job.id))

    def _route(self, handle: JobHandle) -> bool:
        """Without a worker to go to, the job stays parked until one is back."""
        links = {
            link.plan.replica: link
            for link in self.links
            if link.plan.name == handle.model and link.is_responsive and link not in handle.full_links
        }
        handle.link = None
        if links:
            handle.link = links[choose_replica(handle.job, {replica: link.jobs for replica, link in links.items()})]
            handle.link.send(handle.job)
        return handle.link is not None

    def _deliver(self, link: Link, events: list[Event]) -> None:
        for event in events:
            if (handle := self._handles.get(event.job_id)) is None:
                continue
            if type(event) is Failed:
                self._note_failure(handle, link, event.error)
                continue
            if type(event) is Started:
                handle.has_started, handle.prompt_tokens = True, event.prompt_tokens
            handle.inbox.put(event)

    def _note_failure(self, handle: JobHandle, link: Link, error: RequestError) -> None:
        with self._lock:
            if error.status == 503 and handle.withdrawn_for:
                error = handle.withdrawn_for
            elif error.code == "queue_full" and handle.job.id in self._handles and not handle.has_started:
                handle.full_links.append(link)
                if self._route(handle):
                    return
            self._handles.pop(handle.job.id, None)  # or its worker's death could still move it
        handle.fail(error)

    def _rehome(self, link: Link) -> None:
        with self._lock:
            for handle in list(self._handles.values()):
                if handle.link is link and not link.is_connected:
                    if handle.has_started or handle.has_lost_a_worker:
                        self.fail(handle, interrupted("The model worker died during this request.", "worker_died"))
                        continue
                    handle.link, handle.has_lost_a_worker = None, True
            self._route_parked()

    def _route_parked(self) -> None:
        now = time.monotonic()
        for handle in [handle for handle in self._handles.values() if handle.link is None]:
            if handle.withdrawn_for:
                self.fail(handle, handle.withdrawn_for)
            elif now > handle.job.start_by:
                self.fail(handle, unavailable("No worker for this model came up in time.", "worker_unavailable"))
            else:
                self._route(handle)

    def _tick(self) -> None:
        with self._lock:
            self._route_parked()
            self._drain()
        with suppress(FileNotFoundError):  # the folder is gone, which the master reports
            self._supervisor.tick()

    def _drain(self) -> None:
        if self._drain_ends_at is None and (deadline := self._directory.shutdown_deadline()):
            self._drain_ends_at = deadline
            for handle in list(self._handles.values()):
                self.withdraw(handle, shutting_down())
        elif self._drain_ends_at is not None and time.monotonic() > self._drain_ends_at:
            for handle in list(self._handles.values()):
                self.fail(handle, interrupted("The server shut down during this request.", "shutting_down"))
