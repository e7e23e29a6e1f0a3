"""A worker's desk and its links, in states that are hard to reach from outside."""

import math
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

from tests.harness import wait_until
from workers.engine.desk import Desk
from workers.messages import Job, Load, QueueBounds, Ready
from workers.pool.link import Link
from workers.pool.queues import QueueServer
from workers.pool.run_directory import RunDirectory
from workers.settings import ModelSettings, WorkerPlan

ROOMY = QueueBounds(100, 100)


def job(number, caller="one", task=None):
    return Job(number, task, 0, math.inf, math.inf, caller, 0, False)


def prepare(ticket):
    return SimpleNamespace(ticket=ticket, prompt_tokens=1)


def connect(desk, bounds):
    desk.receive(bounds, outbox := SimpleQueue())
    return outbox


def arrival(desk):
    return desk.arrivals.get(timeout=10).ticket


def test_one_callers_slow_prompts_hold_up_no_other_caller():
    may_finish = threading.Event()
    desk = Desk(lambda ticket: (ticket.job.caller == "quick" or may_finish.wait()) and prepare(ticket), None)
    outbox = connect(desk, ROOMY)
    try:
        for number in range(64):
            desk.receive(job(number, "slow"), outbox)
        desk.receive(job(64, "quick"), outbox)
        assert arrival(desk).job.id == 64
    finally:
        may_finish.set()
    assert sorted(arrival(desk).job.id for _ in range(64)) == list(range(64))


def test_an_old_http_process_that_connects_last_does_not_undo_a_reload():
    desk = Desk(prepare, None)
    new, old = connect(desk, ROOMY), connect(desk, QueueBounds(0, 0))
    desk.receive(job(1), new)
    desk.receive(job(2), old)
    assert arrival(desk).job.id == 1
    assert [(event.job_id, event.error.code) for event in old.get_nowait()] == [(2, "queue_full")]


def break_a_sender():
    directory, desk = RunDirectory.create([WorkerPlan("model", "", ModelSettings())]), Desk(prepare, None)
    try:
        address, changes = directory.new_socket_path(), []
        QueueServer(address, directory.authkey, desk, Load).start()
        directory.publish(0, Ready(address, 0, 0, None))
        link = Link(directory, 0, ROOMY, lambda *_: None, lambda link: changes.append(link.is_connected))
        link.start()
        wait_until(lambda: changes)
        link.send(job(1))
        before = arrival(desk)
        link.send(job(2, task=threading.Lock()))  # which cannot be pickled
        wait_until(lambda: len(changes) == 3)
        link.send(job(3))
        return changes, before.closed, arrival(desk).job.id
    finally:
        directory.remove()


def test_a_link_that_cannot_send_is_remade_and_its_old_jobs_end():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # a link's threads never end
        assert process.submit(break_a_sender).result() == ([True, False, True], True, 3)
