"""What this process may use of the machine: cores, memory and GPUs."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

from workers.errors import StartupError

_CGROUPS = Path("/sys/fs/cgroup")
_HELD_MEMORY = ("anon", "file_mapped", "total_rss", "total_mapped_file")  # as versions 2 and 1 name it


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str


def _cgroups(root: Path, version_1_controller: str) -> list[Path]:
    """Our own cgroup and each above it, since any of them may set a limit."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = next((Path(line.removeprefix("0::/")) for line in lines if line.startswith("0::/")), Path())
    return [*(root / group for group in (own, *own.parents)), root / version_1_controller]


def _fields(group: Path, *files: str) -> list[str]:
    fields = []
    for file in files:
        with suppress(OSError):
            fields += (group / file).read_text().split()
    return fields


def cpu_quota(root: Path = _CGROUPS) -> float:
    """How many cores' time the cgroups allow."""
    limits = (_fields(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _cgroups(root, "cpu"))
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()), default=math.inf)


def physical_cores(cpus: Iterable[int]) -> int:
    """Two threads on one core only slow llama.cpp down."""

    def core(cpu: int) -> str:
        with suppress(OSError):
            return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        return str(cpu)

    return len(set(map(core, cpus)))


def usable_cores() -> int:
    return max(1, int(min(physical_cores(os.sched_getaffinity(0)), cpu_quota())))


def schedule_this_thread(policy: int) -> None:
    with suppress(OSError):  # some sandboxes refuse
        os.sched_setscheduler(0, policy, os.sched_param(0))  # on Linux, this is for one thread


def free_host_bytes(root: Path = _CGROUPS) -> int:
    """Under a limit, what other workers hold and the weights that they map are not free, but other cached files are."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        if (limit := _fields(group, "memory.max", "memory.limit_in_bytes")) and limit[0].isdigit():
            stat = _fields(group, "memory.stat")
            held = (int(size) for name, size in zip(stat[::2], stat[1::2], strict=True) if name in _HELD_MEMORY)
            free = min(free, int(limit[0]) - sum(held))
    return int(free)


@contextmanager
def _nvml(failure: str) -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise StartupError(f"NVIDIA's driver says: {error}. {failure}") from None


def visible_gpus() -> list[Gpu]:
    """NVIDIA GPUs, in the order of any CUDA_VISIBLE_DEVICES, whose indices are read as nvidia-smi shows them."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    with _nvml("The GPUs cannot be listed; check them with nvidia-smi."):
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        present = [Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)) for handle in handles]
        pynvml.nvmlShutdown()
    if (inherited := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    visible = []
    for entry in map(str.strip, inherited.split(",")):
        gpu = Gpu(entry, "MIG instance") if entry.startswith("MIG-") else find_gpu(entry, present)
        if gpu is None:  # CUDA too stops at the first entry that it cannot use
            break
        visible.append(gpu)
    return visible


def find_gpu(name: str, gpus: list[Gpu]) -> Gpu | None:
    """By index, or by a UUID or the start of one."""
    if name.isdecimal():
        return gpus[int(name)] if int(name) < len(gpus) else None
    matches = [gpu for gpu in gpus if name and gpu.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def free_gpu_bytes(uuids: Iterable[str]) -> int:
    with _nvml("The GPU's free memory is unknown, so set cache_tokens."):
        pynvml.nvmlInit()
        return sum(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free for uuid in uuids)
