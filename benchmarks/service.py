"""Refusals, disconnects and probes under load, and the completed rate beyond capacity."""

import random
import statistics
import time
from contextlib import ExitStack

from benchmarks.client import Client, in_parallel
from benchmarks.rows import chat, prose
from tests.support.harness import Refused, serving
from tests.support.operating import Pending, log_line, wait_for_load
from workers.settings import DEFAULT_MODEL

_RUNNING, _QUEUED = 8, 4
_TRIALS, _DISCONNECTS = 100, 20
_LOADS = (1, 2, 5)
_WARM_UP_SECONDS, _COUNTED_SECONDS = 4, 20
_LONG = chat("Tell a story.", 2000)


def _short(rng):
    return chat(prose(rng, 12), 24)


def _is_served(server, body):
    try:
        server.ask(body)
    except Refused as refusal:
        assert refusal.error["code"] == "queue_full", refusal
        return False
    return True


def _seconds(rng, check):
    time.sleep(rng.uniform(0, 0.04))  # so that trials fall anywhere in a step
    start = time.perf_counter()
    assert check()
    return time.perf_counter() - start


def _disconnect_seconds(server, rng, request_id):
    """Until its log line can be read, which is after its job has been cancelled."""
    with Pending(server, _LONG, request_id=request_id) as pending:
        wait_for_load(server, _RUNNING, 0)
        seconds = _seconds(rng, lambda: pending.close() or _appears(server, f'"{request_id}"'))
    assert log_line(server, request_id)["status"] == 499
    wait_for_load(server, _RUNNING - 1, 0)
    return seconds


def _appears(server, text):
    give_up = time.monotonic() + 5
    while text not in server.log and time.monotonic() < give_up:
        time.sleep(0.001)
    return text in server.log


def _latencies(server, rng):
    with ExitStack() as held:

        def hold(count, running, waiting):
            for _ in range(count):
                held.enter_context(Pending(server, _LONG))
            wait_for_load(server, running, waiting)

        hold(_RUNNING - 1, _RUNNING - 1, 0)
        disconnects = [_disconnect_seconds(server, rng, f"leaver-{trial}") for trial in range(_DISCONNECTS)]
        hold(1, _RUNNING, 0)
        hold(_QUEUED, _RUNNING, _QUEUED)
        refusals = [_seconds(rng, lambda: not _is_served(server, _LONG)) for _ in range(_TRIALS)]
        probes = [_seconds(rng, lambda: server.get("/health").ok) for _ in range(_TRIALS)]
    wait_for_load(server, 0, 0)
    return {"Refusal by a full queue": refusals, "Noticing a disconnect": disconnects, "`/health`": probes}


def _capacity(server, rng):
    bodies = [_short(rng) for _ in range(4 * _RUNNING)]
    return len(bodies) / Client(server).timed(bodies, _RUNNING, stream=False)[1]


def _completed_rate(server, rng, offered):
    """Arrivals are evenly spaced and wait for no reply. Only replies that end under steady load count."""
    end = _WARM_UP_SECONDS + _COUNTED_SECONDS
    plan = [(number / offered, _short(rng)) for number in range(int(end * offered))]
    start = time.perf_counter()

    def send(entry):
        time.sleep(max(0, start + entry[0] - time.perf_counter()))
        return time.perf_counter() - start if _is_served(server, entry[1]) else None

    ends, _ = in_parallel(send, plan, 4 * (_RUNNING + _QUEUED))
    completed = sum(_WARM_UP_SECONDS < seconds <= end for seconds in filter(None, ends))
    return completed / _COUNTED_SECONDS, ends.count(None) / len(ends)


def measure():
    rng = random.Random(0)
    with serving(DEFAULT_MODEL, "--max-running", _RUNNING, "--max-queue-requests", _QUEUED) as server:
        print(f"| With {_RUNNING} replies running | Median, ms | Worst, ms |\n| --- | --- | --- |")
        for name, seconds in _latencies(server, rng).items():
            print(f"| {name} | {1000 * statistics.median(seconds):.1f} | {1000 * max(seconds):.1f} |", flush=True)
        capacity = _capacity(server, rng)
        rates = {load: _completed_rate(server, rng, load * capacity) for load in _LOADS}
    peak = max(rate for rate, _ in rates.values())
    print("\n| Times capacity | Offered/s | Completed/s | Of the peak | Refused |\n| --- | --- | --- | --- | --- |")
    for load, (rate, refused) in rates.items():
        print(f"| {load} | {load * capacity:.1f} | {rate:.1f} | {rate / peak:.0%} | {refused:.0%} |")
