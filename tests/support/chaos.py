"""Kill a server's processes at random under load, and judge every reply.

`python -m tests.support.chaos` prints the tally and the recovery times as JSON.
"""

import json
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import requests

from tests.support.harness import Interrupted, Refused, serving, wait_until
from tests.support.operating import loop_text, pids
from tests.support.puppet import write_puppet
from tests.support.scripts import CHATML, COUNT, SCRIPTS, THOUGHT, chat, raw

KINDS = ("http", "worker", "supervisor")
OPTIONS = ("--replicas", 2, "--http-workers", 2, "--threads", 1, "--log-level", "warning")
_KILLS_IN_A_BURST = 4  # later ones land while the server is still mending the first
_CASES = [(chat("cuethink"), (THOUGHT, COUNT)), (raw("cueloop", max_tokens=120), ("", loop_text(120)))]


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)  # wrong replies, hangs, and connections that broke without cause
    kills: Counter = field(default_factory=Counter)
    recovery_seconds: dict = field(default_factory=lambda: defaultdict(list))  # by the kind of a burst's last victim


def run(server, clients=64, kills=100, seed=0):
    """Recovery runs from a burst's last kill until a request, sent after it, has had the right reply."""
    report, stop, http_kills = Report(), threading.Event(), []
    with ThreadPoolExecutor(clients) as pool:
        tallies = [pool.submit(_client, server, random.Random(f"{seed} {i}"), stop) for i in range(clients)]
        try:
            _kill_at_random(server, random.Random(seed), kills, report, http_kills)
        finally:
            stop.set()
    for outcome, began, ended in (entry for tally in tallies for entry in tally.result()):
        report.outcomes[outcome] += 1
        is_excused = outcome == "broken" and any(began <= dead and killed <= ended for killed, dead in http_kills)
        if not (is_excused or outcome in ("right", "worker_died")):
            report.faults.append(outcome)
    return report


def _kill_at_random(server, draw, kills, report, http_kills):
    for number in range(1, kills + 1):
        time.sleep(draw.uniform(0, 0.2))
        kind = draw.choice(KINDS)
        victim = draw.choice(wait_until(lambda: pids(server, kind)))  # noqa: B023
        killed_at = time.monotonic()
        with suppress(ProcessLookupError):  # a worker may have just gone with its supervisor
            os.kill(victim, signal.SIGKILL)
        wait_until(lambda: not Path(f"/proc/{victim}").exists() or victim not in pids(server, kind))  # noqa: B023
        report.kills[kind] += 1
        if kind == "http":
            http_kills.append((killed_at, time.monotonic() + 1))  # its threads may outlast it for a moment
        if number % _KILLS_IN_A_BURST == 0 or number == kills:
            wait_until(lambda: _ask(server, *_CASES[0], stream=False) == "right", 120)
            report.recovery_seconds[kind].append(time.monotonic() - killed_at)


def _client(server, draw, stop):
    tally = []
    while not stop.wait(draw.uniform(0, 0.5)):
        began = time.monotonic()
        tally.append((_ask(server, *draw.choice(_CASES), stream=draw.random() < 0.5), began, time.monotonic()))
    return tally


def _ask(server, body, expected, stream):
    try:
        reply = server.ask(body, stream, timeout=90)
    except (Refused, Interrupted) as failure:
        return failure.error["code"]
    except requests.RequestException as error:
        return "hung" if "timed out" in str(error) else "refused" if "refused" in str(error) else "broken"
    return "right" if (reply.reasoning, reply.content) == expected else f"wrong: {reply}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_puppet(path := Path(folder) / "puppet.gguf", CHATML, SCRIPTS)
        with serving(path, *OPTIONS) as server:
            report = run(server)
    recovery = {
        kind: {"median": round(statistics.median(seconds), 2), "worst": round(max(seconds), 2)}
        for kind, seconds in report.recovery_seconds.items()
    }
    print(json.dumps(vars(report) | {"recovery_seconds": recovery}, indent=2))
    raise SystemExit(bool(report.faults))


if __name__ == "__main__":
    main()
