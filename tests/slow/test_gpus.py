"""Offloading, spreading and sizing, on stand-in GPUs whose memory really runs out."""

import os
import random
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.gpus import Gpus
from tests.support.harness import LASTWORD, clean_environment, serving, wait_until
from tests.support.operating import failed_start
from tests.support.oracle import Cold, noise
from tests.support.random_models import Shape, write_random_model

MIB = 1 << 20
DENSE = Shape(width=256, layers=8, heads=4, hidden=2048, context=65_536)  # 54 MiB, and 2 KiB a token
SHAPES = {"dense": DENSE, "experts": Shape(width=256, layers=8, heads=4, hidden=512, experts=4, context=65_536)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offloaded")
    paths = {name: write_random_model(folder / f"{name}.gguf", "llama", shape) for name, shape in SHAPES.items()}
    return paths | {kind: write_random_model(folder / f"{kind}.gguf", kind) for kind in ("gemma3", "qwen35", "llama")}


def check_replies(server, path, callers=3, **fields):
    cold, rng = Cold(path), random.Random(0)
    prompts = [noise(rng, 40 + 20 * caller) for caller in range(callers)]
    body = {"max_tokens": 4, "ignore_eos": True, "logprobs": 0, "return_token_ids": True} | fields
    with ThreadPoolExecutor(callers) as pool:
        for prompt, reply in zip(prompts, pool.map(lambda p: server.ask(body | {"prompt": p}), prompts), strict=True):
            cold.check(prompt, reply.token_ids, [entry["token_logprobs"] for entry in reply.logprobs])


def check_ledger(server, gpus):
    """Each worker holds what was planned for it, and nothing on any other GPU."""
    for worker in server.workers():
        for gpu in range(len(gpus.env["RPC_GPUS_MIB"].split(","))):
            planned = sum(worker["memory"].get(f"RPC{gpu}", {}).values())
            assert 0.95 * planned <= gpus.held(gpu).get(worker["pid"], 0) <= planned


def test_each_gpu_gets_a_replica_that_sees_only_it_and_fills_it(models, tmp_path):
    gpus = Gpus(tmp_path, 450, 10, 600, backend="CUDA")
    with serving(models["dense"], env=gpus.env | {"CUDA_VISIBLE_DEVICES": "2,0"}) as server:
        roomy, tight = server.workers()
        assert [psutil.Process(w["pid"]).environ()["CUDA_VISIBLE_DEVICES"] for w in (roomy, tight)] == ["2", "0"]
        assert (list(gpus.held(2)), list(gpus.held(0)), gpus.held(1)) == ([roomy["pid"]], [tight["pid"]], {})
        assert gpus.held(2)[roomy["pid"]] > 0.85 * 600 * MIB
        assert roomy["cache_tokens"] > tight["cache_tokens"] > tight["context_length"] == 65_536
        assert (roomy["gpu_layers"], roomy["warnings"]) == (9, [])
        check_replies(server, models["dense"])


def plan_of(tmp_path, sizes_mib, *arguments):
    """Each worker's name, GPUs and context, and the warnings."""
    env = clean_environment(Gpus(tmp_path, *sizes_mib).env)
    text = subprocess.check_output([LASTWORD, "doctor", *arguments], env=env, text=True)
    return re.findall(r"Worker +(\w+)#\d on (.*), with a context of (\d+)", text), re.findall("Warning +(.*)", text)


def test_a_gpu_without_room_is_left_out_and_named(models, tmp_path):
    workers, (warning,) = plan_of(tmp_path, [4, 450, 4, 450], models["dense"])
    assert workers == [("dense", "RPC1", "65536"), ("dense", "RPC3", "65536")]
    assert "Too little memory is free on RPC0, RPC2" in warning


def test_a_long_context_comes_before_a_second_replica_unless_a_short_one_is_asked_for(models, tmp_path):
    assert len(plan_of(tmp_path, [230, 230], models["dense"])[0]) == 1
    assert len(plan_of(tmp_path, [230, 230], models["dense"], "--context-length", "8192")[0]) == 2


def test_two_models_take_a_gpu_each_where_sharing_both_would_cut_their_contexts(models, tmp_path):
    config = tmp_path / "lastword.toml"
    config.write_text("".join(f'[[models]]\nmodel = "{models[name]}"\n' for name in SHAPES))
    workers, warnings = plan_of(tmp_path, [450, 450], "--config", config)
    assert (sorted(worker[1:] for worker in workers), warnings) == ([("RPC0", "65536"), ("RPC1", "65536")], [])


def test_the_default_context_is_the_models_own(models, tmp_path):
    with serving(models["dense"], env=Gpus(tmp_path, 700).env) as server:
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 65_536


def test_named_gpus_are_counted_among_the_visible_ones(models, tmp_path):
    env = Gpus(tmp_path, 100, 100, 100, backend="CUDA").env | {"CUDA_VISIBLE_DEVICES": "1,2"}
    with serving(models["llama"], "--gpus", "1,RPC1+0", "--cache-tokens", 4096, env=env) as server:
        seen = [psutil.Process(worker["pid"]).environ()["CUDA_VISIBLE_DEVICES"] for worker in server.workers()]
        assert seen == ["2", "2,1"]
    assert "no GPU 2. Visible GPUs: 0 (RPC0), 1 (RPC1)." in failed_start("owner/not-fetched", "--gpus", "2", env=env)


def test_a_model_too_large_for_one_gpu_is_spread_over_two(models, tmp_path):
    gpus = Gpus(tmp_path, 90, 110)
    with serving(models["dense"], env=gpus.env) as server:
        (worker,) = server.workers()
        assert (worker["gpus"], worker["gpu_layers"]) == (["RPC0", "RPC1"], 9)
        assert "spread over 2 GPUs" in worker["warnings"][0] in server.log
        check_replies(server, models["dense"])
        check_ledger(server, gpus)


@pytest.mark.parametrize(
    ("name", "size_mib", "says"),
    [
        ("experts", 90, "the experts of"),
        ("experts", 40, "of its 8 layers run on the CPU, which"),
        ("dense", 70, "of its 8 layers"),
    ],
)
def test_a_model_too_large_for_its_gpu_moves_experts_and_then_layers_to_the_cpu(models, tmp_path, name, size_mib, says):
    gpus = Gpus(tmp_path, size_mib)
    with serving(models[name], env=gpus.env) as server:
        (worker,) = server.workers()
        assert says in worker["warnings"][-1] in server.log
        assert (worker["gpu_layers"] == 9) == (0 < worker["cpu_expert_layers"] < 8) == (size_mib == 90)
        assert worker["gpu_layers"] > 0
        assert worker["context_length"] >= 16_384
        check_replies(server, models[name])
        check_ledger(server, gpus)


def test_two_models_share_one_gpu_and_a_restarted_worker_gets_the_same_plan(models, tmp_path):
    gpus, config = Gpus(tmp_path, 400), tmp_path / "lastword.toml"
    config.write_text("".join(f'[[models]]\nmodel = "{models[name]}"\n' for name in SHAPES))
    with serving("--config", config, env=gpus.env) as server:
        first, second = server.workers()
        assert first["cache_tokens"] == pytest.approx(second["cache_tokens"], rel=0.1)
        assert sum(gpus.held(0).values()) > 0.75 * 400 * MIB
        os.kill(first["pid"], signal.SIGKILL)
        wait_until(lambda: server.workers()[0]["restarts"] and server.workers()[0]["up"])
        assert server.workers()[0]["cache_tokens"] == first["cache_tokens"]
        for name in SHAPES:
            check_replies(server, models[name], model=name)
        check_ledger(server, gpus)


def test_a_worker_that_runs_out_of_memory_leaves_the_reason_in_the_log(models, tmp_path):
    gpus = Gpus(tmp_path, 200)
    with serving(models["dense"], env=gpus.env) as server:
        (tmp_path / "0" / str(os.getpid())).write_text(str(120 * MIB))  # another program takes most of the GPU
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: "starts again in 0.2" in server.log)
        assert "llama.cpp: " in server.log
        assert "failed to allocate RPC0" in server.log


@pytest.mark.parametrize("kind", ["gemma3", "qwen35"])
def test_windows_and_states_go_to_host_memory_and_back_from_two_gpus(models, tmp_path, kind):
    arguments = "--gpus", "0+1", "--cache-tokens", 256, "--max-running", 1
    cold, prompt = Cold(models[kind]), [*noise(random.Random(1), 200), 256, 1]
    with serving(models[kind], *arguments, env=Gpus(tmp_path, 50, 50).env) as server:
        for _ in range(2):
            reply = server.ask({"prompt": prompt, "max_tokens": 30, "logprobs": 0, "return_token_ids": True})
            cold.check(prompt, reply.token_ids, [entry["token_logprobs"] for entry in reply.logprobs])
            check_replies(server, models[kind], callers=4)
        assert reply.cached_tokens == 201 <= server.workers()[0]["restored_tokens"]
        assert "context is only 256 of the model's 1024 tokens" in server.log


def test_layers_can_be_split_across_gpus(tmp_path):
    path = write_random_model(tmp_path / "m.gguf", "llama", Shape(width=256, heads=4, kv_heads=2, hidden=512, layers=2))
    gpus = Gpus(tmp_path, 100, 100)
    with serving(path, "--gpus", "0+1", "--split-mode", "tensor", "--cache-tokens", 4096, env=gpus.env) as server:
        assert gpus.held(0).keys() == gpus.held(1).keys() == {server.workers()[0]["pid"]}
        check_replies(server, path)


def test_the_doctor_shows_the_plan_and_refuses_what_the_settings_pin_to_a_small_gpu(models, tmp_path):
    def doctor(*arguments):
        command = [LASTWORD, "doctor", models["dense"], *arguments]
        return subprocess.run(command, env=clean_environment(Gpus(tmp_path, 200).env), capture_output=True, text=True)

    plain, packed = (doctor("--cache-tokens", "8192", "--cache-type", kind).stdout for kind in ("f16", "q8_0"))
    assert "GPU 0    RPC0, " in plain
    assert "dense#0 on RPC0, with a context of 8192 tokens, for 64 at once\n" in plain
    assert "RPC0: weights 53.3 MiB, cache 16.0 MiB, buffers" in plain
    assert "cache 8." in packed
    refused = doctor("--gpu-layers", "99", "--context-length", "65536")
    assert (refused.returncode, "of RPC0 memory" in refused.stderr) == (1, True)
