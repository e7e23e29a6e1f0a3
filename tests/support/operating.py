"""What an operator does to a running server: find its processes, hold requests open, read its log."""

import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support.harness import LASTWORD, ROOT, Refused, clean_environment, free_port, processes_of, wait_until
from tests.support.scripts import CHATML, LOOP, raw

GUNICORN = [str(Path(LASTWORD).with_name("gunicorn")), "-c", "deploy/gunicorn.conf.py", "wsgi:app"]
ENDLESS = raw("cueloop", max_tokens=4000, n=64)  # minutes of work for a worker with one place
LONG = raw("cueloop", max_tokens=500, n=4)


def loop_text(tokens):
    return b"".join((CHATML.split(LOOP) * tokens)[:tokens]).decode()


def pids(server, kind):
    """`kind` is http, worker or supervisor."""
    found = []
    for process in processes_of(server):
        with suppress(psutil.Error):
            words = process.cmdline()
            role = "worker" if "workers.worker" in words else "supervisor" if "workers.pool.supervisor" in words else ""
            if not role and process.ppid() == server.process.pid:
                role = "http"
            found += [process.pid] * (role == kind)
    return sorted(found)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(pid))


def wait_for_load(server, running, waiting):
    def load():
        workers = server.workers()
        return sum(worker["running"] for worker in workers), sum(worker["waiting"] for worker in workers)

    wait_until(lambda: load() == (running, waiting))


def log_lines(server, request_id):
    lines = (json.loads(line) for line in server.log.splitlines() if line.startswith("{") and line.endswith("}"))
    return [line for line in lines if line["request_id"] == request_id]


def log_line(server, request_id):
    (line,) = wait_until(lambda: log_lines(server, request_id))
    return line


def connect(server, sent=b""):
    client = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=30)
    client.sendall(sent)
    return client


def peak_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def refusal(server, body, **options):
    with pytest.raises(Refused) as caught:
        server.ask(body, **options)
    return caught.value


class Pending(http.client.HTTPConnection):
    """A request that has been sent, and whose reply is not read until it is asked for."""

    def __init__(self, server, body, key=None, request_id="pending"):
        super().__init__(server.url.removeprefix("http://"), timeout=60)
        headers = {"Authorization": f"Bearer {key or server.key}", "X-Request-ID": request_id}
        self.request(
            "POST", "/v1/chat/completions" if "messages" in body else "/v1/completions", json.dumps(body), headers
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def outcome(self):
        """The status, with the text or the error's code. For whole completions."""
        with self.getresponse() as response:
            body = json.load(response)
        return response.status, body["error"]["code"] if "error" in body else body["choices"][0]["text"]


def failed_start(*arguments, env=None, command=None):
    """Returns the one message with which the command ends, having checked that it leaves nothing behind."""
    with tempfile.TemporaryDirectory() as folder:
        environment = clean_environment({"LASTWORD_PORT": str(free_port()), "TMPDIR": folder} | (env or {}))
        command = command or [LASTWORD, "serve", *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        with subprocess.Popen(command, env=environment, cwd=ROOT, **options) as process:
            try:
                output, _ = process.communicate(timeout=120)
                assert processes_of(SimpleNamespace(process=process)) == []
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode > 0
        assert os.listdir(folder) == []
    lines = [line for line in output.splitlines() if line and not line.startswith(("Loading ", "Usage: ", "Try '"))]
    assert len(lines) == 1, output
    assert lines[0].startswith("Error: "), output
    return lines[0]


def wait_for_clean_exit(server):
    status = server.process.wait(60)
    wait_until(lambda: not processes_of(server))
    assert list(server.log_path.parent.glob("lastword-*")) == []
    assert "Traceback" not in server.log
    return status
