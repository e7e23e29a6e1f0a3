import fcntl
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import requests

from tests.support.harness import LASTWORD, Interrupted, serving, sse_chunks, wait_until
from tests.support.operating import (
    ENDLESS,
    LONG,
    Pending,
    frozen,
    kill,
    log_line,
    pids,
    wait_for_clean_exit,
    wait_for_load,
)
from tests.support.scripts import COUNT, chat, raw
from workers.pool.run_directory import RunDirectory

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


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("kind", ["worker", "supervisor"])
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


def test_a_worker_that_loads_is_replaced_once_it_makes_no_progress(server):
    directory, (old,) = RunDirectory(*server.log_path.parent.glob("lastword-*")), pids(server, "worker")
    kill(old)
    (loading,) = wait_until(lambda: pids(server, "worker"))
    with frozen(loading):
        assert directory.ready(0).pid == old
        for _ in range(10):  # well over freeze_timeout, as a large model's load would be
            directory.beat(0)
            time.sleep(0.5)
        assert pids(server, "worker") == [loading]
        assert server.ask(chat("cuedirect")).content == COUNT
    assert "made no progress in loading for 3 seconds" in server.log


@pytest.mark.parametrize("kind", ["http", "worker", "supervisor", "master"])
def test_running_out_of_files_for_a_moment_ends_nothing(server, kind):
    (pid,) = [server.process.pid] if kind == "master" else pids(server, kind)
    limits, before = resource.prlimit(pid, resource.RLIMIT_NOFILE), {k: pids(server, k) for k in ("worker", kind)}
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    if kind in ("worker", "master"):  # so that each needs a file
        os.kill(*pids(server, "http"), signal.SIGKILL)
        time.sleep(0.2)
    with Pending(server, raw("cueraw")) as meanwhile:
        time.sleep(1)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        assert meanwhile.outcome() == (200, " " + COUNT)
    assert {k: pids(server, k) for k in before} == before
    os.kill(*pids(server, "supervisor"), signal.SIGKILL)  # to mend this takes the pool's thread and the link's
    wait_until(lambda: server.workers()[0]["pid"] not in before["worker"])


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
        stamp = os.stat(model)
        os.utime(model)  # as if it had been overwritten
        os.kill(*pids(server, "worker"), signal.SIGKILL)
        wait_until(lambda: server.log.count("starts again") >= 3)
        assert re.findall(r"again in (\S+) seconds", server.log)[:3] == ["0.1", "0.2", "0.4"]
        assert "was overwritten after the server started" in server.log
        with Pending(server, raw("cueraw")) as hopeless:
            assert hopeless.outcome() == (503, "worker_unavailable")
        os.utime(model, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        wait_until(lambda: server.get("/ready").ok, 60)
        assert server.ask(chat("cuedirect")).content == COUNT


def test_a_job_that_a_dead_worker_had_never_gets_503(puppet_path, tmp_path):
    model = shutil.copy(puppet_path, tmp_path)
    with serving(model, "--max-running", 1, "--max-queue-seconds", 2) as server, Pending(server, ENDLESS):
        wait_for_load(server, running=1, waiting=0)
        with Pending(server, raw("cueraw")) as suspect:
            wait_for_load(server, running=1, waiting=1)
            os.truncate(model, 0)
            kill(*pids(server, "worker"))
            assert suspect.outcome() == (500, "worker_died")


def test_a_stopped_supervisor_does_not_outlive_term(puppet_path):
    with serving(puppet_path, "--threads", 1) as server, frozen(*pids(server, "supervisor")):
        server.process.terminate()
        assert wait_for_clean_exit(server) == 0


def test_a_full_tmpdir_stops_no_request_and_no_recovery(puppet_path, tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=1m small {tmp_path}"
    if subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("this user may not mount a small file system of its own")
    serve = f"TMPDIR={tmp_path} exec {LASTWORD} serve {puppet_path} --threads 1 --http-workers 1"
    with serving(command=[*private, f"{mount} && {serve}"]) as server:
        with pytest.raises(OSError, match="No space left"):
            Path(f"/proc/{server.process.pid}/root{tmp_path}/filler").write_bytes(bytes(1 << 20))
        for served, kind in enumerate(("http", "worker", "supervisor")):
            assert server.ask(chat("cuedirect")).content == COUNT
            assert server.metric("vllm:request_success_total") == served + 1
            kill(*pids(server, kind))
            wait_until(lambda: server.workers()[0]["restarts"] == served)  # noqa: B023
        with server.post("/v1/completions", LONG | {"stream": True}) as running:
            server.process.terminate()
            assert sum(bool(chunk["choices"][0]["finish_reason"]) for chunk in sse_chunks(running)) == LONG["n"]
        assert wait_for_clean_exit(server) == 0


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
