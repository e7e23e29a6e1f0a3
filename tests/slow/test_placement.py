"""Cores, threads and the host's limits, and what NVIDIA's library adds to ggml's view, for which it is a stand-in."""

import math
import os
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from tests.support.gpus import Gpus
from tests.support.harness import serving
from workers.errors import StartupError
from workers.llama import devices
from workers.model_file import ModelFile
from workers.plan import ModelPlan
from workers.pool import hardware
from workers.settings import ModelSettings
from workers.sizing.__main__ import survey
from workers.sizing.placement import named_gpus


@pytest.fixture
def nvml(monkeypatch):
    """Two cards, the second cut into MIG instances."""

    def by_address(address):
        if address not in ("0000:01:00.0", "0000:02:00.0"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return address[6]

    calls = {"nvmlInit": lambda: None, "nvmlDeviceGetCount": lambda: 2, "nvmlDeviceGetHandleByPciBusId": by_address}
    calls |= {"nvmlDeviceGetUUID": "GPU-{}bcd".format, "nvmlDeviceGetMigMode": lambda card: [card == "2", 0]}
    monkeypatch.setattr(hardware, "pynvml", SimpleNamespace(NVMLError=pynvml.NVMLError, **calls))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def listed(monkeypatch, *cards):
    """What is made of ggml's report of these cards, each a name, a PCI address and ggml's type."""

    def describe(handle, reference):
        found = reference._obj
        found.name, found.pci_address, found.type, found.description = *cards[handle], b""

    monkeypatch.setattr(devices, "_count", cards.__len__)
    monkeypatch.setattr(devices, "_properties", describe)
    for name in ("_get", "_registry"):
        monkeypatch.setattr(devices, name, int)
    monkeypatch.setattr(devices, "_name", lambda handle: cards[handle][0])
    monkeypatch.setattr(devices, "_type", lambda handle: cards[handle][2])
    monkeypatch.setattr(devices, "_registry_name", lambda handle: cards[handle][0][:-1])
    return devices.list_devices()


@pytest.mark.usefixtures("nvml")
def test_cards_are_named_by_uuid_and_counted_once(monkeypatch):
    cuda, vulkan = (b"CUDA0", b"0000:01:00.0", 1), (b"Vulkan0", b"0000:01:00.0", 1)
    amd, integrated = (b"Vulkan1", b"0000:09:00.0", 1), (b"Vulkan2", None, 2)
    found = listed(monkeypatch, cuda, vulkan, amd, integrated, (b"CPU0", None, 0))
    assert [(device.id, device.selector) for device in found] == [("GPU-1bcd", "0"), ("Vulkan1", "Vulkan1")]
    assert named_gpus(ModelSettings(gpus=("GPU-1", "1")), found) == [(found[0],), (found[1],)]
    assert [device.is_integrated for device in listed(monkeypatch, integrated)] == [True]


@pytest.mark.usefixtures("nvml")
def test_mig_instances_of_one_card_stay_apart(monkeypatch):
    instances = [(name, b"0000:02:00.0", 1) for name in (b"CUDA0", b"CUDA1")]
    assert [device.id for device in listed(monkeypatch, *instances)] == ["CUDA0", "CUDA1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-b, MIG-a")
    assert [(d.id, d.selector) for d in listed(monkeypatch, *instances)] == [("MIG-b", "MIG-b"), ("MIG-a", "MIG-a")]


@pytest.mark.usefixtures("nvml")
def test_a_build_that_cannot_use_the_machines_gpu_says_so(monkeypatch, puppet_path):
    listed(monkeypatch)
    assert (
        "has a GPU, but llama.cpp cannot use it"
        in survey([ModelPlan("m", ModelFile.open(puppet_path), ModelSettings())]).warnings[0]
    )
    with pytest.raises(StartupError, match="A GPU is asked for, and there is one"):
        survey([ModelPlan("m", ModelFile.open(puppet_path), ModelSettings(gpus=("0",)))])


def test_every_thread_of_a_cpu_replica_stays_on_its_cores_and_sees_no_gpu(puppet_path, tmp_path):
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    env = Gpus(tmp_path, 100, backend="CUDA").env
    with serving(puppet_path, "--cpus", f"{last},{first}", "--gpus", "none", env=env) as server:
        for worker, core in zip(server.workers(), (last, first), strict=True):
            process = psutil.Process(worker["pid"])
            assert {frozenset(os.sched_getaffinity(thread.id)) for thread in process.threads()} == {frozenset([core])}
            assert (worker["threads"], process.environ()["CUDA_VISIBLE_DEVICES"]) == (1, "")


@pytest.fixture
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(hardware, "physical_cores", lambda cpus: len(set(cpus)))
    monkeypatch.setattr(hardware, "cpu_quota", lambda: math.inf)


@pytest.fixture
def placed(puppet_path, sixteen_cores):
    return lambda **settings: (
        survey([ModelPlan("m", ModelFile.open(puppet_path), ModelSettings(gpus=("none",), **settings))]).plans
    )


def test_replicas_divide_what_they_share(placed, monkeypatch):
    assert [plan.threads for plan in placed(replicas=3)] == [5, 5, 5]
    assert [plan.threads for plan in placed(replicas=3, cpus=("0-7", "8-9+12"))] == [4, 3, 4]
    monkeypatch.setattr(hardware, "cpu_quota", lambda: 4.5)
    assert [plan.threads for plan in placed(replicas=2)] == [2, 2]


@pytest.mark.parametrize("entry", ["8-16", "3-1", "all", "-1"])
def test_cores_that_cannot_be_had_are_refused(placed, entry):
    with pytest.raises(StartupError, match=f"cpus: {entry} "):
        placed(cpus=(entry,))


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "250000 100000", "memory.max": "9000", "memory.stat": "anon 1500\nfile 7000\nfile_mapped 500"},
        {
            "cpu/cpu.cfs_quota_us": "125000",
            "cpu/cpu.cfs_period_us": "50000",
            "memory/memory.limit_in_bytes": "9000",
            "memory/memory.stat": "rss 1500\ntotal_rss 1500\ntotal_cache 7000\ntotal_mapped_file 500",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_cgroup_limits_are_read(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (hardware.cpu_quota(tmp_path), hardware.free_host_bytes(tmp_path)) == (2.5, 7000)


def test_a_cgroup_without_limits_sets_none(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert hardware.cpu_quota(tmp_path) == math.inf
    assert hardware.free_host_bytes(tmp_path) > 2**20
