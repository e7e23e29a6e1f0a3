"""Pinning, judged by what each worker process sees. NVML is a stand-in, and so is a build's claim to have CUDA."""

import math
import os

import psutil
import pytest

from tests.support.cast import COUNT, chat
from tests.support.harness import serving
from tests.support.operating import failed_start
from workers.errors import StartupError
from workers.pool import hardware
from workers.pool.placement import place
from workers.settings import ModelSettings, WorkerPlan

UUIDS = ["GPU-aaaa", "GPU-bbbb", "GPU-cccc"]
NVML = f"""
from types import SimpleNamespace

UUIDS = {UUIDS}
NVMLError = OSError
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = UUIDS.__len__
nvmlDeviceGetHandleByIndex = UUIDS.__getitem__
nvmlDeviceGetHandleByUUID = nvmlDeviceGetUUID = nvmlDeviceGetName = str
nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(free=(1160 if handle == UUIDS[0] else 1200) << 20)
"""
CUDA_BUILD = """
import sys

if {"workers.worker", "workers.build_info"} & set(sys.orig_argv):
    import llama_cpp

    llama_cpp.llama_supports_gpu_offload = lambda: True
"""


@pytest.fixture
def with_gpus(tmp_path):
    (tmp_path / "pynvml.py").write_text(NVML)
    return {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0,1,2"}


@pytest.fixture
def with_cuda(with_gpus, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CUDA_BUILD)
    return with_gpus


def devices_seen(server):
    return [psutil.Process(worker["pid"]).environ()["CUDA_VISIBLE_DEVICES"] for worker in server.workers()]


def test_by_default_each_inherited_gpu_gets_a_replica_sized_to_its_memory(puppet_path, with_cuda):
    with serving(puppet_path, env=with_cuda | {"CUDA_VISIBLE_DEVICES": "2,GPU-a"}) as server:
        assert devices_seen(server) == ["GPU-cccc", "GPU-aaaa"]
        roomy, tight = (worker["cache_tokens"] for worker in server.workers())
        assert roomy / tight == pytest.approx((0.9 * 1200 - 1024) / (0.9 * 1160 - 1024), rel=0.05)
        assert server.ask(chat("cuedirect")).content == COUNT


def test_indices_count_within_the_inherited_gpus(puppet_path, with_cuda):
    env = with_cuda | {"CUDA_VISIBLE_DEVICES": "1,2"}
    with serving(puppet_path, "--gpus", "1,GPU-c+0", "--cache-tokens", 4096, env=env) as server:
        assert devices_seen(server) == ["GPU-cccc", "GPU-cccc,GPU-bbbb"]
    assert "no GPU GPU-a. Visible GPUs: 0 (GPU-bbbb), 1 (GPU-cccc)." in failed_start("--gpus", "GPU-a", env=env)


def test_a_cpu_only_build_refuses_a_gpu_that_is_asked_for(puppet_path, with_gpus, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CUDA_BUILD.replace("True", "False"))
    assert "built for the CPU only" in failed_start(puppet_path, "--gpus", "0", env=with_gpus)


def test_a_cpu_only_build_says_that_it_leaves_a_gpu_unused(caplog):
    (plan,) = place([WorkerPlan("m", "", ModelSettings())], [hardware.Gpu("GPU-aaaa", "")], lambda: False)
    assert plan.gpus == ()
    assert "runs on the CPU, though there is a GPU" in caplog.text


def test_every_thread_of_a_cpu_replica_stays_on_its_cores_and_sees_no_gpu(puppet_path, with_cuda):
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    with serving(puppet_path, "--cpus", f"{last},{first}", "--gpus", "none", env=with_cuda) as server:
        assert devices_seen(server) == ["", ""]
        for worker, core in zip(server.workers(), (last, first), strict=True):
            threads = psutil.Process(worker["pid"]).threads()
            assert {frozenset(os.sched_getaffinity(thread.id)) for thread in threads} == {frozenset([core])}
            assert worker["threads"] == 1


@pytest.fixture
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(hardware, "physical_cores", lambda cpus: len(set(cpus)))
    monkeypatch.setattr(hardware, "cpu_quota", lambda: math.inf)


def placed(gpus=(), **settings):
    return place([WorkerPlan("m", "", ModelSettings(**settings))], [hardware.Gpu(g, g) for g in gpus], lambda: True)


@pytest.mark.usefixtures("sixteen_cores")
def test_replicas_divide_what_they_share(monkeypatch):
    assert [plan.threads for plan in placed(replicas=3)] == [5, 5, 5]
    assert [plan.threads for plan in placed(replicas=3, cpus=("0-7", "8-9+12"))] == [4, 3, 4]
    shares = [(*plan.gpus, plan.memory_share) for plan in placed(UUIDS[:2], replicas=3)]
    assert shares == [("GPU-aaaa", 0.5), ("GPU-bbbb", 1), ("GPU-aaaa", 1)]
    monkeypatch.setattr(hardware, "cpu_quota", lambda: 4.5)
    assert [plan.threads for plan in placed(replicas=2)] == [2, 2]


@pytest.mark.usefixtures("sixteen_cores")
@pytest.mark.parametrize("entry", ["8-16", "3-1", "all", "-1"])
def test_cores_that_cannot_be_had_are_refused(entry):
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
