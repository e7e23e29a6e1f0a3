"""What `lastword doctor` reports. It makes the checks and the plan that a start makes, and loads no weights."""

import os
from collections.abc import Iterator
from importlib.metadata import version

from app import launch
from app.keys import Keyring
from app.settings import Settings
from workers.plan import WorkerPlan, size_text
from workers.pool import hardware


def report(settings: Settings) -> Iterator[str]:
    keyring, server = Keyring(settings.server), settings.server
    launch.check_exposure(server.host, server, keyring)
    survey = launch.survey(settings)
    yield f"Build    llama-cpp-python {version('llama-cpp-python')}: {survey.build_features}"
    yield f"CPU      {hardware.usable_cores()} usable cores among {sorted(os.sched_getaffinity(0))}"
    yield f"Memory   {size_text(survey.free_host_bytes)} free"
    for index, gpu in enumerate(survey.devices):
        memory = f"{size_text(gpu.free_bytes)} free of {size_text(gpu.total_bytes)}"
        yield f"GPU {index}    {gpu.id}, {gpu.description}: {memory}"
    if not survey.devices:
        yield "GPU      none that llama.cpp can use"
    yield from (f"Warning  {warning}" for warning in survey.warnings)
    yield f"Listen   {server.host} port {server.port}, {'with keys' if keyring else 'without a key'}"
    for plan in survey.plans:
        yield from _worker(plan)
    yield "The settings are sound."


def _worker(plan: WorkerPlan) -> Iterator[str]:
    allocation, indent = plan.allocation, " " * 9
    if plan.replica == 0:
        yield f"Model    {plan.file.path}"
    yield f"Worker   {plan.label} on {plan.summary}" + (f", on cores {list(plan.cores)}" if plan.cores else "")
    for place, usage in allocation.usage.items():
        yield f"{indent}{place}: " + ", ".join(f"{name} {size_text(size)}" for name, size in usage._asdict().items())
    tier = f", and up to {size_text(allocation.host_cache_bytes)} more go to host memory"
    yield f"{indent}The cache holds {allocation.cache_tokens} tokens{tier if allocation.host_cache_bytes else ''}."
    yield from (f"Warning  {note}" for note in allocation.notes)
