import fcntl
import os
import re
import resource
import shutil
import signal

import psutil
import pytest
import requests

from tests.support.cast import COUNT, chat, raw
from tests.support.harness import Interrupted, serving, sse_chunks, wait_until
from tests.support.operating import ENDLESS, Pending, frozen, log_line, pids, wait_for_clean_exit, wait_for_load

STREAM = ENDLESS | {"stream": True}


@pytest.fixture(scope="module")
def shared(puppet_path):
    with serving(puppet_path, "--max-running", 1, "--threads", 1, "--freeze-timeout", 3, "--http-workers", 1) as server:
        yield server


@pytest.fixture
def server(shared):
    assert shared.ask(chat("cuedirect")).content == COUNT
    wait_for_load(shared, running=0, waiting=0)
    return shared


def error_of(response):
    with pytest.raises(Interrupted) as caught:
        list(sse_chunks(response))
    return caught.value.error["code"]


@pytest.mark.parametrize(
    ("kind", "number"), [("worker", signal.SIGKILL), ("worker", signal.SIGSTOP), ("supervisor", signal.SIGKILL)]
)
def test_a_started_job_fails_and_a_queued_one_waits_for_the_new_worker(server, kind, number):
    restarts, http = server.metric("lastword_worker_restarts_total"), psutil.Process(*pids(server, "http"))
    queue_connections = len(http.net_connections("unix"))
    with server.post("/v1/completions", STREAM) as started, Pending(server, raw("cueraw")) as queued:
        wait_for_load(server, running=1, waiting=1)
        os.kill(*pids(server, kind), number)
        assert error_of(started) == "worker_died"
        assert queued.outcome() == (200, " " + COUNT)
    assert server.metric("lastword_worker_restarts_total") == restarts + 1
    assert [len(pids(server, kind)) for kind in ("worker", "supervisor")] == [1, 1]
    wait_until(lambda: len(http.net_connections("unix")) <= queue_connections)


def test_a_whole_reply_that_is_cut_off_must_not_be_retried(server):
    started = server.metric("vllm:request_queue_time_seconds_count")
    with Pending(server, ENDLESS, request_id="cut") as running:
        wait_until(lambda: server.metric("vllm:request_queue_time_seconds_count") > started)
        os.kill(*pids(server, "worker"), signal.SIGKILL)
        with running.getresponse() as response:
            assert (response.status, response.headers["x-should-retry"]) == (500, "false")
    assert log_line(server, "cut")["error"] == "worker_died"


def test_a_job_moves_once_at_most(server):
    (first,) = pids(server, "worker")
    with Pending(server, ENDLESS) as running:
        wait_for_load(server, running=1, waiting=0)
        with Pending(server, ENDLESS) as ahead:
            wait_for_load(server, running=1, waiting=1)
            with Pending(server, ENDLESS) as behind:
                wait_for_load(server, running=1, waiting=2)
                os.kill(first, signal.SIGKILL)
                assert running.outcome() == (500, "worker_died")
                wait_for_load(server, running=1, waiting=1)
                os.kill(*pids(server, "worker"), signal.SIGKILL)
                assert [ahead.outcome(), behind.outcome()] == [(500, "worker_died")] * 2


def test_the_jobs_of_a_killed_http_worker_end(server):
    worker = psutil.Process(*pids(server, "worker"))
    descriptors = worker.num_fds()
    with server.post("/v1/completions", STREAM) as response:
        os.kill(*pids(server, "http"), signal.SIGKILL)
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            list(sse_chunks(response))
    wait_for_load(server, running=0, waiting=0)
    assert pids(server, "worker") == [worker.pid]
    wait_until(lambda: worker.num_fds() <= descriptors)


def test_probes_answer_while_the_worker_is_frozen(server):
    with frozen(*pids(server, "worker")):
        wait_until(lambda: server.get("/ready").status_code == 503)
        assert server.get("/health").status_code == 200
    wait_until(lambda: server.get("/ready").ok)


def test_the_run_directory_is_locked_as_systemd_tmpfiles_asks(server):
    folder = os.open(*server.log_path.parent.glob("lastword-*"), os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(folder)


def test_a_worker_that_cannot_start_is_retried_ever_more_slowly(puppet_path, tmp_path):
    model = shutil.copy(puppet_path, tmp_path)
    with serving(model, "--max-queue-seconds", 0.5) as server:
        os.rename(model, tmp_path / "away")
        os.kill(*pids(server, "worker"), signal.SIGKILL)
        wait_until(lambda: server.log.count("starts again") >= 3)
        assert re.findall(r"again in (\S+) seconds", server.log)[:3] == ["0.1", "0.2", "0.4"]
        assert "is not a model that llama.cpp can load" in server.log
        with Pending(server, raw("cueraw")) as hopeless:
            assert hopeless.outcome() == (503, "worker_unavailable")
        os.rename(tmp_path / "away", model)
        wait_until(lambda: server.get("/ready").ok, 60)
        assert server.ask(chat("cuedirect")).content == COUNT


def test_one_replicas_trouble_spares_the_other(puppet_path):
    with serving(puppet_path, "--replicas", 2, "--threads", 1) as server:
        (supervisor,), (first, second) = pids(server, "supervisor"), (worker["pid"] for worker in server.workers())
        free = sorted(set(range(64)) - set(map(int, os.listdir(f"/proc/{supervisor}/fd"))))
        limits = resource.prlimit(supervisor, resource.RLIMIT_NOFILE)
        resource.prlimit(supervisor, resource.RLIMIT_NOFILE, (free[1], limits[1]))  # too few to start a process
        os.kill(first, signal.SIGRTMIN + 1)  # a signal without a name
        wait_until(lambda: "could not be started" in server.log or "Traceback" in server.log)
        assert (pids(server, "supervisor"), pids(server, "worker")) == ([supervisor], [second])
        resource.prlimit(supervisor, resource.RLIMIT_NOFILE, limits)
        wait_until(lambda: server.metric("lastword_worker_restarts_total") == 1)


def test_a_server_whose_folder_is_deleted_ends(puppet_path):
    with serving(puppet_path, "--threads", 1) as server:
        shutil.rmtree(*server.log_path.parent.glob("lastword-*"), ignore_errors=True)
        assert wait_for_clean_exit(server) == 1
        assert "Set TMPDIR" in server.log


def test_a_killed_master_leaves_no_orphan_and_frees_the_port(puppet_path):
    with serving(puppet_path, "--http-workers", 2) as server:
        server.process.kill()
        wait_for_clean_exit(server)
        with pytest.raises(requests.ConnectionError):
            server.get("/health")
