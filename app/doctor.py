"""What `lastword doctor` reports. It makes the checks that a start makes, and downloads and loads nothing."""

import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from app import launch
from app.keys import Keyring
from app.settings import Settings
from workers.pool import hardware


def report(settings: Settings) -> Iterator[str]:
    build, gpus, server = launch.build_info(), hardware.visible_gpus(), settings.server
    yield f"Build    llama-cpp-python {version('llama-cpp-python')}, {'with' if build['gpu'] else 'no'} usable GPU"
    yield f"         {build['features']}"
    yield f"CPU      {hardware.usable_cores()} usable cores among {sorted(os.sched_getaffinity(0))}"
    yield f"Memory   {hardware.free_host_bytes() / 2**30:.1f} GiB free"
    yield from (f"GPU {index}    {gpu.name}, {gpu.uuid}" for index, gpu in enumerate(gpus))
    if not gpus:
        yield "GPU      none visible"
    keyring = Keyring(server)
    launch.check_exposure(server.host, server, keyring)
    yield f"Listen   {server.host} port {server.port}, {'with keys' if keyring else 'without a key'}"
    for model in settings.models:
        is_local = model.model.endswith(".gguf") or Path(model.model).is_file()
        yield f"Model    {launch.fetch(model) if is_local else model.model + ', pulled at the start if need be'}"
    for plan in launch.plan_workers(settings):
        cores = f" on cores {list(plan.cores)}" if plan.cores else ""
        yield f"Worker   {plan.label}: {' and '.join(plan.gpus) or 'CPU'}, threads: {plan.threads}{cores}"
    yield "The settings are sound."
