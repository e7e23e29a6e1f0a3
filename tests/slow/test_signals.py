import os
import signal
import time
from contextlib import suppress

import pytest
import requests

from tests.support.harness import Interrupted, serving, sse_chunks, wait_until
from tests.support.operating import (
    ENDLESS,
    GUNICORN,
    LONG,
    Pending,
    frozen,
    kill,
    loop_text,
    pids,
    refusal,
    wait_for_clean_exit,
    wait_for_load,
)
from tests.support.scripts import COUNT, chat, raw


def text_of(response):
    choices = sorted((chunk["choices"][0] for chunk in sse_chunks(response)), key=lambda choice: choice["index"])
    return "".join(choice["text"] for choice in choices)


def is_ready(server):
    with suppress(requests.ConnectionError):
        return server.get("/ready").ok


def test_hup_rereads_keys_and_limits_and_cuts_no_stream(puppet_path, tmp_path):
    keys, config = tmp_path / "keys.toml", tmp_path / "lastword.toml"
    keys.write_text('[old]\nkey = "old-secret"')
    config.write_text('keys_file = "keys.toml"\nhttp_workers = 1')
    with serving(puppet_path, "--config", config, key="old-secret") as server:
        (worker,), (old_http,) = pids(server, "worker"), pids(server, "http")
        with server.post("/v1/completions", LONG | {"stream": True}) as stream:
            with frozen(worker):
                keys.write_text('[new]\nkey = "new-secret"')
                config.write_text('keys_file = "keys.toml"\nhttp_workers = 1\nmax_body_mb = 1')
                server.process.send_signal(signal.SIGHUP)
                wait_until(lambda: server.get("/v1/models").status_code == 401)
                server.key = "new-secret"
                wait_until(lambda: server.get("/v1/models").ok)

                # The old process is still there, and must not be counted in place of a new one.
                kill(*set(pids(server, "http")) - {old_http})
                wait_until(lambda: is_ready(server) is not None)
            assert text_of(stream) == loop_text(500) * 4
        assert refusal(server, raw("x" * 2**20)).status == 413

        keys.write_text("[new\n")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "The settings were not reloaded" in server.log)
        assert server.ask(chat("cuedirect")).content == COUNT
        assert refusal(server, chat("cuedirect"), key="old-secret").status == 401
        assert pids(server, "worker") == [worker]


def test_a_burst_of_hups_piles_up_no_workers_and_the_last_one_counts(puppet_path, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[old]\nkey = "old-secret"')
    with serving(puppet_path, "--keys-file", keys, "--http-workers", 1, key="new-secret") as server:
        for number in range(100):
            if number == 99:
                keys.write_text('[new]\nkey = "new-secret"')
            server.process.send_signal(signal.SIGHUP)
            time.sleep(0.01)
            if number % 10 == 0:
                assert is_ready(server)
                assert len(pids(server, "http")) <= 4
        wait_until(lambda: server.get("/v1/models").ok)
        assert len(list(server.log_path.parent.glob("lastword-*/counter_*"))) <= 4


def test_a_recycled_http_worker_is_replaced_before_its_last_stream_ends(puppet_path):
    command = [*GUNICORN, "-w", "1", "--max-requests", "5"]
    with (
        serving(command=command, env={"LASTWORD_MODEL": str(puppet_path)}) as server,
        server.post("/v1/completions", LONG | {"stream": True}) as stream,
    ):
        with frozen(*pids(server, "worker")):
            assert all(server.get("/health", timeout=20).ok for _ in range(8))
        assert text_of(stream) == loop_text(500) * 4


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the master", "to the group"])
def test_term_refuses_the_queue_and_lets_running_replies_finish(puppet_path, send):
    with (
        serving(puppet_path, "--max-running", 1, "--no-speculation", "--drain-timeout", 600) as server,
        server.post("/v1/completions", LONG | {"stream": True}) as running,
        Pending(server, raw("cueraw")) as queued,
    ):
        wait_for_load(server, running=1, waiting=1)
        send(server.process.pid, signal.SIGTERM)
        wait_until(lambda: not is_ready(server))
        assert queued.outcome() == (503, "shutting_down")
        assert text_of(running) == loop_text(500) * 4
        assert wait_for_clean_exit(server) == 0


@pytest.mark.parametrize(("number", "drain"), [(signal.SIGTERM, 0.5), (signal.SIGINT, 600)], ids=["deadline", "ctrl-c"])
def test_a_reply_that_cannot_finish_gets_an_error(puppet_path, number, drain):
    with (
        serving(puppet_path, "--max-running", 1, "--drain-timeout", drain) as server,
        server.post("/v1/completions", ENDLESS | {"stream": True}) as running,
    ):
        greeting = server.log
        os.killpg(server.process.pid, number)
        with pytest.raises(Interrupted, match="shutting_down"):
            text_of(running)
        assert wait_for_clean_exit(server) == 0
        assert [line for line in server.log.removeprefix(greeting).splitlines() if not line.startswith("{")] == []
