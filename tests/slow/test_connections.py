"""Clients that are slow, silent or many, and the others beside them."""

import http.client
import json
import resource
import select
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import requests

from tests.support.harness import LASTWORD, ROOT, clean_environment, free_port, serving, wait_until
from tests.support.operating import ENDLESS, GUNICORN, Pending, connect, frozen, log_line, pids, refusal, wait_for_load
from tests.support.scripts import COUNT, chat, raw

BODY = json.dumps(raw("cueraw")).encode()
KEYS = """
batch = { key = "batch" }
peer = { key = "peer" }
urgent = { key = "urgent", priority = 10 }
"""


def head(length=None, key="batch", extra=""):
    lines = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n{extra}"
    return f"{lines}Content-Length: {length or len(BODY)}\r\n\r\n".encode()


def outcome(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        body = json.load(response)
    return response.status, body["error"]["code"] if "error" in body else body["choices"][0]["text"]


def has_answer(client, seconds=0):
    poll = select.poll()
    poll.register(client, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def threads(server):
    return psutil.Process(*pids(server, "http")).num_threads()


@pytest.fixture
def stack():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with ExitStack() as stack:
        yield stack
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture(scope="module")
def options(puppet_path, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.toml").write_text(KEYS)
    return [str(puppet_path), "--keys-file", str(keys), "--http-workers", "1", "--threads", "1"]


@pytest.fixture(scope="module")
def patient(options):
    """It has the usual limit of 1,024 files, and no deadline passes within a test."""
    command = ["prlimit", "--nofile=1024", LASTWORD, "serve", *options, "--stall-timeout", "600"]
    with serving(command=command, key="batch") as server:
        http = pids(server, "http")
        yield server
        assert pids(server, "http") == http
        assert "Traceback" not in server.log
        assert "open files" not in server.log


@pytest.fixture(scope="module")
def strict(options):
    bounds = ("--stall-timeout", 1, "--max-open-requests", 4, "--max-running", 2)
    with serving(*options, *bounds, key="batch") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST /v1/comp", head()[:-2], head(key="wrong"), b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"],
    ids=["silent", "in the first line", "in the headers", "refused before its body", "kept alive"],
)
def test_more_idle_connections_than_files_hold_up_nobody(patient, stack, sent):
    for _ in range(1200):
        stack.enter_context(connect(patient, sent))
    assert patient.get("/health", timeout=20).ok
    assert patient.ask(chat("cuedirect")).content == COUNT


@pytest.mark.parametrize("key", ["urgent", "peer", "batch"])
def test_slow_uploads_that_fill_every_slot_give_way(patient, stack, key):
    uploads = [stack.enter_context(connect(patient, head() + b"{")) for _ in range(512)]
    wait_until(lambda: threads(patient) > 512)
    time.sleep(1.5)
    assert patient.ask(chat("cuedirect"), key=key).content == COUNT
    assert [outcome(upload) for upload in filter(has_answer, uploads)] == [(503, "too_many_open_requests")]


@pytest.mark.parametrize("key", ["urgent", "peer"])
def test_a_queued_request_gives_its_slot_to_a_better_claim(strict, stack, key):
    for waiting in range(4):
        latest = stack.enter_context(Pending(strict, ENDLESS))
        wait_for_load(strict, running=2, waiting=waiting)
    assert refusal(strict, raw("cueraw")).error["code"] == "too_many_open_requests"
    assert strict.ask(chat("cuedirect"), key=key).content == COUNT
    assert latest.outcome() == (503, "too_many_open_requests")


def test_running_requests_that_fill_every_slot_keep_out_only_lesser_claims(options):
    with serving(*options, "--max-open-requests", 2, key="urgent") as server, ExitStack() as running:
        for key, newcomer in (("batch", "urgent"), ("urgent", "batch")):
            for _ in range(2):
                running.enter_context(server.post("/v1/completions", ENDLESS | {"stream": True, "n": 16}, key=key))
            with Pending(server, raw("cueraw"), newcomer) as request:
                assert request.outcome()[0] == (200 if newcomer == "urgent" else 503)
            running.close()
            wait_for_load(server, running=0, waiting=0)


def trickle(client, data):
    """Never silent for as long as the stall timeout. Returns once the server has had enough."""
    for byte in data:
        if has_answer(client, 0.2):
            return
        client.sendall(bytes([byte]))
    pytest.fail("the server waited for all of it")


def test_a_head_has_one_deadline_however_it_trickles(strict):
    with connect(strict) as client, suppress(ConnectionResetError):
        trickle(client, head())
        assert client.recv(1) == b""


def test_a_body_has_one_deadline_however_it_trickles(strict):
    with connect(strict, head()) as client:
        trickle(client, BODY)
        assert outcome(client) == (400, "incomplete_body")


def test_a_large_body_may_take_longer_while_it_keeps_coming(strict):
    with connect(strict, head(len(BODY) + 10 * 8192) + BODY) as client:
        for _ in range(10):
            time.sleep(0.2)
            client.sendall(b" " * 8192)
        assert outcome(client) == (200, " " + COUNT)


def test_requests_are_read_wherever_they_are_cut(patient):
    request = head() + BODY
    with connect(patient) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in request[:-1]:
            client.sendall(bytes([byte]))
            time.sleep(0.001)
        for cut in (1, 30, len(head()) - 1, len(head()), len(head()) + 5):
            client.sendall(request[-1:] + request[:cut])  # the next one begins in the same packet
            assert outcome(client) == (200, " " + COUNT)
            client.sendall(request[cut:-1])


def test_an_endless_head_is_refused(patient):
    with connect(patient, head()[:-2] + f"X-Filler: {'x' * 8000}\r\n".encode() * 9) as client:
        assert client.recv(12) == b"HTTP/1.1 431"


def test_a_client_that_closes_its_sending_side_is_told_why_it_gets_no_reply(patient):
    with frozen(*pids(patient, "worker")), connect(patient, head(extra="X-Request-ID: half\r\n") + BODY) as client:
        client.shutdown(socket.SHUT_WR)
        assert outcome(client) == (400, "client_left")
    assert log_line(patient, "half")["status"] == 499


def test_gunicorns_own_tls_still_serves(puppet_path, tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(["openssl", "req", "-x509", "-nodes", *subject, *files], check=True, capture_output=True)
    command = [*GUNICORN, "--keyfile", key, "--certfile", certificate]
    environment = clean_environment({"LASTWORD_MODEL": str(puppet_path), "LASTWORD_PORT": str(port)})
    with subprocess.Popen(command, env=environment, cwd=ROOT) as process, requests.Session() as session:

        def ask():
            with suppress(requests.ConnectionError):
                body = BODY.ljust(1 << 20)
                return session.post(f"https://127.0.0.1:{port}/v1/completions", body, verify=str(certificate)).json()

        try:
            assert [wait_until(ask)["choices"][0]["text"], ask()["choices"][0]["text"]] == [" " + COUNT] * 2
        finally:
            process.terminate()
