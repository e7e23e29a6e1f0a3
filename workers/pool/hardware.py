"""What this process may use of the machine: cores and memory, and what NVIDIA's driver says of its cards."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

_CGROUPS = Path("/sys/fs/cgroup")
_HELD_MEMORY = ("anon", "file_mapped", "total_rss", "total_mapped_file")  # as versions 2 and 1 name it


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


def has_nvidia_gpu() -> bool:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return bool(pynvml.nvmlDeviceGetCount()) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return False


def nvidia_uuid(pci_address: str) -> str:
    """Empty for another maker's card, and for one that is cut into MIG instances, which share its address."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_address)
        with suppress(pynvml.NVMLError):  # most cards have no such mode
            if pynvml.nvmlDeviceGetMigMode(handle)[0]:
                return ""
        return str(pynvml.nvmlDeviceGetUUID(handle))
    return ""
