"""Read which GPUs and cores the settings name, and give each replica its threads."""

import os
import re
from dataclasses import replace

from workers.errors import StartupError
from workers.plan import Device, WorkerPlan
from workers.pool import hardware
from workers.settings import ModelSettings

CPU_BUILD = (
    "llama.cpp cannot use it. Install llama-cpp-python again with CMAKE_ARGS=-DGGML_CUDA=on, or set gpus to none."
)
_MOST_THREADS_BESIDE_A_GPU = 4


def named_gpus(settings: ModelSettings, devices: list[Device]) -> list[tuple[Device, ...]]:
    """The GPUs of each entry, none of them for the CPU. Empty if the choice is left to us."""
    if settings.gpus == ("none",) or settings.gpu_layers == 0:
        return [()]
    if settings.gpu_layers and not (settings.gpus or devices):
        _find_gpu("0", devices)
    return [
        tuple(dict.fromkeys(_find_gpu(name.strip(), devices) for name in entry.split("+"))) for entry in settings.gpus
    ]


def _find_gpu(name: str, devices: list[Device]) -> Device:
    """By index, or by an id or the start of one."""
    if name.isdecimal():
        matches = devices[int(name) : int(name) + 1]
    else:
        matches = [d for d in devices if d.id == name] or [d for d in devices if name and d.id.startswith(name)]
    if len(matches) == 1:
        return matches[0]
    if not devices and hardware.has_nvidia_gpu():
        raise StartupError(f"A GPU is asked for, and there is one, but {CPU_BUILD}")
    visible = ", ".join(f"{index} ({device.id})" for index, device in enumerate(devices)) or "none"
    raise StartupError(f"gpus: there is no GPU {name}. Visible GPUs: {visible}.")


def named_cores(settings: ModelSettings) -> list[tuple[int, ...]]:
    return [_cores(entry) for entry in settings.cpus] or [()]


def with_cores(plans: list[WorkerPlan]) -> list[WorkerPlan]:
    entries = [named_cores(plan.settings) for plan in plans]
    plans = [replace(plan, cores=cores[plan.replica % len(cores)]) for plan, cores in zip(plans, entries, strict=True)]
    return [replace(plan, threads=plan.settings.threads or max(_threads(plan, plans), 1)) for plan in plans]


def _threads(plan: WorkerPlan, plans: list[WorkerPlan]) -> int:
    if plan.cores:
        neighbours = sum(not set(plan.cores).isdisjoint(other.cores) for other in plans)
        return min(hardware.physical_cores(plan.cores) // neighbours, hardware.usable_cores())
    if plan.allocation.is_on_gpus:
        return min(hardware.usable_cores() // len(plans), _MOST_THREADS_BESIDE_A_GPU)
    return hardware.usable_cores() // sum(not other.cores and not other.allocation.is_on_gpus for other in plans)


def _cores(entry: str) -> tuple[int, ...]:
    allowed = os.sched_getaffinity(0)
    cores: set[int] = set()
    for span in entry.split("+"):
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", span.strip())
        wanted = set(range(int(match[1]), int(match[2] or match[1]) + 1)) if match else set()
        if not wanted or not wanted <= allowed:
            raise StartupError(
                f"cpus: {span} is not a range of the cores that this process may use: {sorted(allowed)}."
            )
        cores |= wanted
    return tuple(sorted(cores))
