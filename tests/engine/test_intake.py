"""A worker's intake and its links, in states that are hard to reach from outside."""

import math
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace

from tests.support.harness import wait_until
from workers.intake.intake import Intake
from workers.messages import Job, Load, QueueBounds, Ready
from workers.plan import ON_CPU, Allocation, WorkerPlan
from workers.pool.link import Link
from workers.pool.queues import QueueServer
from workers.pool.run_directory import RunDirectory
from workers.settings import ModelSettings

ROOMY = QueueBounds(100, 100)


def job(number, caller="one", task=None):
    return Job(number, task, 0, math.inf, math.inf, caller, 0, False)


def prepare(state):
    return SimpleNamespace(state=state, prompt_tokens=1)


def connect(intake, bounds):
    intake.receive(bounds, outbox := SimpleQueue())
    return outbox


def arrival(intake):
    return intake.arrivals.get(timeout=10).state


def test_one_callers_slow_prompts_hold_up_no_other_caller():
    may_finish = threading.Event()
    intake = Intake(lambda state: (state.job.caller == "quick" or may_finish.wait()) and prepare(state), None)
    outbox = connect(intake, ROOMY)
    try:
        for number in range(64):
            intake.receive(job(number, "slow"), outbox)
        intake.receive(job(64, "quick"), outbox)
        assert arrival(intake).job.id == 64
    finally:
        may_finish.set()
    assert sorted(arrival(intake).job.id for _ in range(64)) == list(range(64))


def test_a_callers_long_histories_do_not_hold_up_its_short_request():
    may_finish = threading.Event()
    intake = Intake(lambda state: (not state.job.body_bytes or may_finish.wait()) and prepare(state), None)
    outbox = connect(intake, ROOMY)
    try:
        for number in range(8):
            intake.receive(replace(job(number), body_bytes=300_000), outbox)
        intake.receive(job(8), outbox)
        assert arrival(intake).job.id == 8
    finally:
        may_finish.set()


def test_an_old_http_process_that_connects_last_does_not_undo_a_reload():
    intake = Intake(prepare, None)
    new, old = connect(intake, ROOMY), connect(intake, QueueBounds(0, 0))
    intake.receive(job(1), new)
    intake.receive(job(2), old)
    assert arrival(intake).job.id == 1
    assert [(event.job_id, event.error.code) for event in old.get_nowait()] == [(2, "queue_full")]


def break_a_sender():
    directory, intake = (
        RunDirectory.create([WorkerPlan("model", None, ModelSettings(), allocation=Allocation(ON_CPU, None, 8, 8, 1))]),
        Intake(prepare, None),
    )
    try:
        address, changes = directory.new_socket_path(), []
        QueueServer(address, directory.authkey, intake, Load).start()
        directory.publish(0, Ready(address, 0, 0, None))
        link = Link(directory, 0, ROOMY, lambda *_: None, lambda link: changes.append(link.is_connected))
        link.start()
        wait_until(lambda: changes)
        link.send(job(1))
        before = arrival(intake)
        link.send(job(2, task=threading.Lock()))  # which cannot be pickled
        wait_until(lambda: len(changes) == 3)
        link.send(job(3))
        return changes, before.closed, arrival(intake).job.id
    finally:
        directory.remove()


def test_a_link_that_cannot_send_is_remade_and_its_old_jobs_end():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # a link's threads never end
        assert process.submit(break_a_sender).result() == ([True, False, True], True, 3)
