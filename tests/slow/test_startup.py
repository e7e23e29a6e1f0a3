import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.harness import LASTWORD, Server, clean_environment, free_port, serving, wait_until
from tests.support.operating import GUNICORN, failed_start, pids, wait_for_clean_exit
from tests.support.rewriting import rewrite
from tests.support.scripts import COUNT, chat


@pytest.mark.parametrize(
    ("arguments", "env", "says"),
    [
        (["--prot", "1"], {}, "--port"),
        (["--port", "http"], {}, "port = 'http'"),
        (["--api-key", "hunter2"], {}, "Set LASTWORD_API_KEY"),
        ([], {"LASTWORD_MAX_RUNING": "2"}, "Did you mean LASTWORD_MAX_RUNNING?"),
        (["--config", "absent.toml"], {}, "Cannot read absent.toml"),
        (["--gpus", "0"], {"CUDA_VISIBLE_DEVICES": ""}, "there is no GPU 0"),
        (["--gpu-layers", "8"], {"CUDA_VISIBLE_DEVICES": ""}, "there is no GPU 0"),
        (["--cpus", "9999"], {}, "cpus: 9999"),
        (["--host", "0.0.0.0"], {}, "without a key"),
        (["--host", "0.0.0.0"], {"LASTWORD_API_KEY": " "}, "without a key"),
        (["--context-length", "512", "--cache-tokens", "256"], {}, "cache_tokens must be at least"),
        (["--cache-tokens", str(10**10)], {}, "does not fit"),
        (["--host-cache-mb", str(10**9)], {}, "host_cache_mb comes to"),
        (["--chat-template", "absent.jinja"], {}, "no file absent.jinja"),
    ],
)
def test_a_bad_setting_ends_the_command(puppet_path, arguments, env, says):
    assert says in failed_start(puppet_path, *arguments, env=env)


@pytest.mark.parametrize("damage", ["missing", "not a model", "cut in the header", "cut in the weights"])
def test_a_damaged_model_is_named(puppet_path, tmp_path, damage):
    whole, path = puppet_path.read_bytes(), tmp_path / "damaged.gguf"
    contents = {"not a model": b"<html>", "cut in the header": whole[:900], "cut in the weights": whole[:-5000]}
    if damage in contents:
        path.write_bytes(contents[damage])
    assert str(path) in failed_start(path, "--replicas", 2)


def test_a_busy_port_is_named(puppet_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: address already in use" in failed_start(puppet_path, "--port", port)


def test_a_temporary_folder_too_deep_for_sockets_is_named(puppet_path, tmp_path):
    (deep := tmp_path / ("x" * 100)).mkdir()
    assert "Set TMPDIR" in failed_start(puppet_path, env={"TMPDIR": str(deep)})
    assert os.listdir(deep) == []


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["-k", "sync"], "Leave out --worker-class"),
        (["--threads", "4"], "Leave out --worker-class and --threads"),
        (["--preload"], "without --preload"),
        (["-b", "0.0.0.0:0"], "without a key"),
    ],
)
def test_a_gunicorn_set_up_that_would_not_hold_is_refused(puppet_path, options, says):
    assert says in failed_start(command=GUNICORN + options, env={"LASTWORD_MODEL": str(puppet_path)})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_loading_leaves_nothing(puppet_path, tmp_path_factory, number):
    log_path = tmp_path_factory.mktemp("run") / "log"
    env = clean_environment({"TMPDIR": str(log_path.parent), "LASTWORD_PORT": str(free_port())})
    with log_path.open("w") as log:
        process = subprocess.Popen([LASTWORD, "serve", puppet_path], stderr=log, env=env, start_new_session=True)
    server = Server("", process, log_path)
    try:
        os.kill(wait_until(lambda: pids(server, "worker"))[0], signal.SIGSTOP)
    finally:
        process.send_signal(number)
    assert wait_for_clean_exit(server) != 0


def test_gunicorn_loads_the_model_once_across_workers_reloads_and_recycling(puppet_path):
    command = [*GUNICORN, "-w", "3", "--max-requests", "4"]
    with serving(command=command, env={"LASTWORD_MODEL": str(puppet_path)}) as server:
        (worker,), seen = pids(server, "worker"), set()
        for number in range(40):
            assert server.ask(chat("cuedirect")).content == COUNT
            seen |= set(pids(server, "http"))
            if number == 20:
                server.process.send_signal(signal.SIGHUP)
        assert len(seen) > 8
        wait_until(lambda: len(pids(server, "http")) == 3)
        assert pids(server, "worker") == [worker]
        wait_until(lambda: server.metric("vllm:request_success_total") == 40)


def test_a_split_model_serves_and_the_greeting_can_be_pasted(puppet_path, tmp_path):
    rewrite(puppet_path, tmp_path / "parts.gguf", split_max_tensors=5)
    env = {"LASTWORD_API_KEY": "greeting-secret"}
    with serving(tmp_path / "parts-00001-of-00003.gguf", env=env, key="greeting-secret") as server:
        assert server.ask(chat("cuedirect", model="parts")).content == COUNT
        (line,) = re.findall(r"curl .*", server.log)
        pasted = subprocess.run(line, shell=True, env=os.environ | env, capture_output=True, check=True)
        assert json.loads(pasted.stdout)["choices"][0]["message"]["role"] == "assistant"
        assert "greeting-secret" not in server.log


def test_the_doctor_reports_and_refuses_as_a_start_would(puppet_path, tmp_path):
    def doctor(*arguments):
        command = [sys.executable, "-m", "app.cli", "doctor", puppet_path, *arguments]
        return subprocess.run(command, env=clean_environment(), capture_output=True, text=True)

    core = min(os.sched_getaffinity(0))
    sound = doctor("--cpus", f"{core},{core}", "--gpus", "none")
    assert sound.returncode == 0
    assert f"puppet#1 on 1 CPU thread, with a context of 4096 tokens, for 64 at once, on cores [{core}]" in sound.stdout
    assert sound.stdout.endswith("The settings are sound.\n")
    assert (
        "Warning  context_length is 9000, but the model was trained on 4096"
        in doctor("--context-length", "9000").stdout
    )
    huge = doctor("--cache-tokens", str(10**10))
    assert (huge.returncode, "TiB of host memory" in huge.stderr) == (1, True)
    (template := tmp_path / "broken.jinja").write_text("{% if ")
    assert "does not compile" in doctor("--chat-template", template).stderr
    assert "no classifier" in doctor("--pooling", "rank").stderr
    exposed = doctor("--host", "0.0.0.0")
    assert (exposed.returncode, "without a key" in exposed.stderr, "sound" in exposed.stdout) == (1, True, False)
