"""What this process may use of the machine: cores, memory and GPUs."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str


def _cgroup_values(version_2: str, version_1: str, root: Path) -> Iterator[list[str]]:
    """A limit's fields for our cgroup and each above it, since any of them may set it."""
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    for file in (*(root / group / version_2 for group in (Path(own), *Path(own).parents)), root / version_1):
        with suppress(OSError):
            yield file.read_text().split()


def cpu_quota(root: Path = _CGROUPS) -> float:
    """How many cores' time the cgroups allow."""
    period = next(_cgroup_values("cpu.cfs_period_us", "cpu/cpu.cfs_period_us", root), ["100000"])
    limits = [fields + period for fields in _cgroup_values("cpu.max", "cpu/cpu.cfs_quota_us", root)]
    return min((int(fields[0]) / int(fields[1]) for fields in limits if fields[0].isdigit()), default=math.inf)


def physical_cores(cpus: Iterable[int]) -> int:
    """Two threads on one core only slow llama.cpp down."""

    def core(cpu: int) -> str:
        with suppress(OSError):
            return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        return str(cpu)

    return len(set(map(core, cpus)))


def usable_cores() -> int:
    return max(1, int(min(physical_cores(os.sched_getaffinity(0)), cpu_quota())))


def free_host_bytes(root: Path = _CGROUPS) -> int:
    limits = _cgroup_values("memory.max", "memory/memory.limit_in_bytes", root)
    own = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(int(f[0]) - own for f in limits if f[0].isdigit())]))


def visible_gpus() -> list[Gpu]:
    """NVIDIA GPUs, in the order of any CUDA_VISIBLE_DEVICES, whose indices are read as nvidia-smi shows them."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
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
    pynvml.nvmlInit()
    return sum(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free for uuid in uuids)
