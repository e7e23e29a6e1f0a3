"""Give every replica of every model its GPUs, cores and threads, or say why that cannot be done."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from workers.errors import StartupError
from workers.pool import hardware
from workers.pool.hardware import Gpu
from workers.settings import ModelSettings, WorkerPlan

log = logging.getLogger("lastword.server")
_MOST_THREADS_BESIDE_A_GPU = 4
_CPU_BUILD = (
    "llama-cpp-python was built for the CPU only. Install it again with CMAKE_ARGS=-DGGML_CUDA=on, or set gpus to none."
)


def place(models: Sequence[WorkerPlan], gpus: list[Gpu], build_has_gpu: Callable[[], bool]) -> list[WorkerPlan]:
    """`models` holds one unplaced plan for each model."""
    plans = [replica for model in models for replica in _replicas(model, gpus, build_has_gpu)]
    sharing = sum(not plan.cores and not plan.gpus for plan in plans)
    placed = []
    for index, plan in enumerate(plans):
        if plan.cores:
            neighbours = sum(not set(plan.cores).isdisjoint(other.cores) for other in plans)
            cores = min(hardware.physical_cores(plan.cores) // neighbours, hardware.usable_cores())
        elif plan.gpus and plan.settings.gpu_layers is None:
            cores = min(hardware.usable_cores() // len(plans), _MOST_THREADS_BESIDE_A_GPU)
        else:
            cores = hardware.usable_cores() // max(sharing, 1)
        still_to_load = sum(plan.shares_device_with(other) for other in plans[index:])
        placed.append(replace(plan, threads=plan.settings.threads or max(cores, 1), memory_share=1 / still_to_load))
    return placed


def _replicas(model: WorkerPlan, gpus: list[Gpu], build_has_gpu: Callable[[], bool]) -> list[WorkerPlan]:
    settings = model.settings
    devices = _devices(settings, gpus, build_has_gpu)
    cores = [_cores(entry) for entry in settings.cpus] or [()]
    count = settings.replicas or max(len(devices), len(cores))
    return [
        replace(model, replica=i, gpus=devices[i % len(devices)], cores=cores[i % len(cores)]) for i in range(count)
    ]


def _devices(settings: ModelSettings, gpus: list[Gpu], build_has_gpu: Callable[[], bool]) -> list[tuple[str, ...]]:
    if settings.gpus == ("none",) or settings.gpu_layers == 0:
        return [()]
    if not settings.gpus and not settings.gpu_layers:
        if gpus and not build_has_gpu():
            log.warning("%s runs on the CPU, though there is a GPU: %s", settings.model, _CPU_BUILD)
            return [()]
        return [(gpu.uuid,) for gpu in gpus] or [()]
    devices = [tuple(_gpu(name, gpus).uuid for name in entry.split("+")) for entry in settings.gpus]
    devices = devices or [(gpu.uuid,) for gpu in gpus or [_gpu("0", gpus)]]
    if not build_has_gpu():
        raise StartupError(f"A GPU is asked for, but {_CPU_BUILD}")
    return devices


def _gpu(name: str, gpus: list[Gpu]) -> Gpu:
    if gpu := hardware.find_gpu(name.strip(), gpus):
        return gpu
    visible = ", ".join(f"{index} ({gpu.uuid})" for index, gpu in enumerate(gpus)) or "none"
    raise StartupError(f"gpus: there is no GPU {name}. Visible GPUs: {visible}.")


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
