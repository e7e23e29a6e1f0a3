"""Pinning and sizing on whatever GPUs llama.cpp finds. `make test-gpu` runs these."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from app.launch import survey
from app.settings import load_settings
from tests.support.harness import serving
from tests.support.oracle import Cold, noise
from tests.support.random_models import REAL_CACHES, Shape, write_random_model


@pytest.fixture(scope="module")
def gpus(puppet_path):
    def look():
        return survey(load_settings({"model": str(puppet_path), "gpus": "none"})).devices

    assert look(), "llama.cpp finds no GPU"
    return look


def test_each_replica_takes_memory_on_its_own_gpu_alone(puppet_path, gpus):
    before = gpus()
    with serving(puppet_path) as server:
        assert [worker["gpus"] for worker in server.workers()] == [[gpu.id] for gpu in before]
    with serving(puppet_path, "--gpus", len(before) - 1) as server:
        taken = [old.free_bytes - new.free_bytes for old, new in zip(before, gpus(), strict=True)]
        (worker,) = server.workers()
        assert taken[-1] > 0.9 * sum(worker["memory"][before[-1].id].values()) > 10 * max([0, *taken[:-1]])
        if before[-1].backend == "CUDA":
            assert psutil.Process(worker["pid"]).environ()["CUDA_VISIBLE_DEVICES"] == before[-1].selector


@pytest.mark.parametrize("kind", REAL_CACHES)
def test_a_real_models_cache_fills_the_gpu_and_every_place_can_be_used(tmp_path, gpus, kind):
    path, rng = write_random_model(tmp_path / "m.gguf", kind, REAL_CACHES[kind]), random.Random(0)
    with serving(path, "--gpus", 0) as server:
        (worker,), gpu = server.workers(), gpus()[0]
        print(kind, {key: worker[key] for key in ("context_length", "cache_tokens", "max_running", "memory")}, gpu)
        assert gpu.free_bytes < 0.15 * gpu.total_bytes or worker["cache_tokens"] == 1 << 20
        bodies = [{"prompt": noise(rng, 40), "max_tokens": 8, "ignore_eos": True} for _ in range(worker["max_running"])]
        with ThreadPoolExecutor(len(bodies)) as pool:
            assert {reply.tokens for reply in pool.map(server.ask, bodies)} == {8}
        assert server.workers()[0]["restarts"] == 0


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("layers", [3, 99])
def test_a_prompt_that_comes_back_from_host_memory_has_the_cpus_logprobs(tmp_path, gpus, kind, layers):
    shape = Shape(width=256, heads=2, layers=4)
    path, rng = (
        write_random_model(tmp_path / "m.gguf", kind, replace(shape, experts=2 * (kind == "llama"))),
        random.Random(0),
    )
    cold, prompt = Cold(path), [*noise(rng, 900), 256, 1]
    everywhere = "+".join(map(str, range(len(gpus()))))
    with serving(path, "--gpus", everywhere, "--gpu-layers", layers, "--cache-tokens", 1024) as server:
        for _ in range(2):
            reply = server.ask({"prompt": prompt, "max_tokens": 20, "logprobs": 0, "return_token_ids": True})
            cold.check(prompt, reply.token_ids, [entry["token_logprobs"] for entry in reply.logprobs])
            server.ask({"prompt": noise(rng, 1000), "max_tokens": 1})
        assert reply.cached_tokens == 901
