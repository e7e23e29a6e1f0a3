"""A model worker's process: load one model, serve its queues, and step until killed."""

import gc
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty

from workers.engine.loading import load_engine
from workers.errors import StartupError
from workers.heartbeat import Heartbeat
from workers.logs import configure_logging
from workers.messages import Ready
from workers.plan import WorkerPlan
from workers.pool.queues import HEARTBEAT_SECONDS, QueueServer
from workers.pool.run_directory import RunDirectory
from workers.text.vocabulary import STACK_BYTES

log = logging.getLogger("lastword.worker")
_PROGRESS_LINE_SECONDS = 1


def serve(directory: RunDirectory, index: int, plan: WorkerPlan, restarts: int, heartbeat: Heartbeat) -> None:
    reported_at = time.monotonic()

    def report(fraction: float) -> None:
        nonlocal reported_at
        heartbeat.note_progress()
        if time.monotonic() > reported_at + _PROGRESS_LINE_SECONDS:
            reported_at = time.monotonic()
            log.info("Loading %s: %d%%", plan.label, 100 * fraction)

    engine, facts = load_engine(plan, report)
    address = directory.new_socket_path()
    QueueServer(address, directory.authkey, engine.intake, engine.load).start()
    gc.collect()
    gc.set_threshold(20_000)
    gc.freeze()  # the vocabulary is millions of objects that no collection needs to visit
    directory.publish(index, Ready(address, os.getpid(), restarts, facts))
    heartbeat.is_loading, arrivals = False, engine.intake.arrivals
    while True:
        with suppress(Empty):
            while engine.is_idle or not arrivals.empty():
                engine.add(arrivals.get(timeout=HEARTBEAT_SECONDS))  # type: ignore[arg-type]
            engine.step()
        heartbeat.note_progress()


def main(path: str, index: int, restarts: int) -> None:
    directory = RunDirectory(Path(path))
    plan = directory.plans[index]
    configure_logging(plan.log_level)
    sys.setswitchinterval(0.0005)  # a thread that renders a huge prompt hands the GIL back to the engine this soon

    heartbeat = Heartbeat(lambda: directory.beat(index), plan.allocation.is_on_gpus)

    def run() -> None:
        try:
            serve(directory, index, plan, restarts, heartbeat)
        except StartupError as error:
            directory.report_failure(index, str(error))
        except BaseException:
            log.exception("%s failed", plan.label)
        os._exit(1)

    threading.stack_size(STACK_BYTES)  # for every thread from here on, since most of them tokenize
    (engine := threading.Thread(target=run, name="engine")).start()
    heartbeat.run(engine)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
