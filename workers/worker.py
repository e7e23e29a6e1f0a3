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

from workers.engine.embedder import Embedder
from workers.engine.generator import Generator
from workers.engine.llama import Model, supports_gpu
from workers.engine.sizing import open_context
from workers.errors import StartupError
from workers.intake.prompts import PromptEncoder
from workers.logs import configure_logging
from workers.messages import ModelFacts, Ready
from workers.pool.queues import HEARTBEAT_SECONDS, QueueServer
from workers.pool.run_directory import RunDirectory
from workers.settings import WorkerPlan
from workers.text.vocabulary import STACK_BYTES

log = logging.getLogger("lastword.worker")


def load_engine(plan: WorkerPlan) -> tuple[Generator | Embedder, ModelFacts]:
    reported_at = time.monotonic()

    def report(fraction: float) -> None:
        nonlocal reported_at
        if time.monotonic() > reported_at + 1:
            reported_at = time.monotonic()
            log.info("Loading %s: %d%%", plan.label, 100 * fraction)

    settings = plan.settings
    if plan.gpus and not supports_gpu():
        raise StartupError(f"llama.cpp cannot use {', '.join(plan.gpus)}. Check the driver with nvidia-smi.")
    gpu_layers = (-1 if settings.gpu_layers is None else settings.gpu_layers) if plan.gpus else 0
    model = Model(plan.path, gpu_layers, report)
    prompts = PromptEncoder(model, settings)
    if model.pooling > 0:
        embedder = Embedder(model, prompts, plan)
        length = embedder.context_length
        return embedder, ModelFacts("rerank" if model.is_reranker else "embed", length, length, plan.threads)
    context, length = open_context(model, plan)
    table = prompts.vocabulary.table
    facts = ModelFacts(
        "generate", length, context.cache_tokens, plan.threads, prompts.dialect.name, table.text(table.eos)
    )
    return Generator(context, prompts, settings, length), facts


def serve(directory: RunDirectory, index: int, plan: WorkerPlan, restarts: int) -> None:
    engine, facts = load_engine(plan)
    address = directory.new_socket_path()
    QueueServer(address, directory.authkey, engine.intake, engine.load).start()
    gc.collect()
    gc.set_threshold(20_000)
    gc.freeze()  # the vocabulary is millions of objects that no collection needs to visit
    directory.publish(index, Ready(address, os.getpid(), restarts, facts))
    arrivals, beat_at = engine.intake.arrivals, 0.0
    while True:
        with suppress(Empty):
            while engine.is_idle or not arrivals.empty():
                engine.add(arrivals.get(timeout=HEARTBEAT_SECONDS))  # type: ignore[arg-type]
            engine.step()
        if (now := time.monotonic()) > beat_at + HEARTBEAT_SECONDS:
            directory.beat(index)
            beat_at = now


def main(path: str, index: int, restarts: int) -> None:
    directory = RunDirectory(Path(path))
    plan = directory.plans[index]
    configure_logging(plan.log_level)
    sys.setswitchinterval(0.0005)  # a thread that renders a huge prompt hands the GIL back to the engine this soon

    def run() -> None:
        try:
            serve(directory, index, plan, restarts)
        except StartupError as error:
            directory.report_failure(index, str(error))
        except BaseException:
            log.exception("%s failed", plan.label)
        os._exit(1)

    threading.stack_size(STACK_BYTES)  # for every thread from here on, since most of them tokenize
    (engine := threading.Thread(target=run, name="engine")).start()
    engine.join()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
