import http.client
import re
import socket

import pytest

from tests.support.harness import serving, wait_until
from tests.support.operating import ENDLESS, Pending, frozen, kill, log_line, pids, refusal, wait_for_load
from tests.support.scripts import COUNT, chat, raw

KEYS = """
app = { key = "app-secret" }
single = { key = "single-secret", max_concurrent = 1 }
scraper = { key = "scraper-secret", metrics_only = true }
"""


@pytest.fixture(scope="module")
def server(puppet_path, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.toml").write_text(KEYS)
    options = ("--keys-file", keys, "--http-workers", 2, "--max-running", 1, "--log-level", "debug")
    with serving(puppet_path, *options, env={"LASTWORD_API_KEY": "plain-secret"}, key="app-secret") as server:
        yield server


@pytest.mark.parametrize("path", ["/v1/models", "/status", "/metrics", "/v1/completions", "/tokenize", "/nowhere"])
@pytest.mark.parametrize("header", ["", "Bearer wrong", "Bearer ", "Basic app-secret", "Bearer app-secreté"])
def test_every_route_but_the_probes_needs_a_key(server, path, header):
    for method in ("GET", "POST"):
        response = server.request(method, path, headers={"Authorization": header})
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")


@pytest.mark.parametrize("path", ["/health", "/ready"])
def test_probes_need_none(server, path):
    assert server.get(path, headers={"Authorization": ""}).ok


@pytest.mark.parametrize(
    "headers", [{"Authorization": "bearer  plain-secret"}, {"Authorization": "", "x-api-key": "app-secret"}]
)
def test_a_key_is_taken_as_clients_send_it(server, headers):
    assert server.ask(chat("cuedirect"), headers=headers).content == COUNT


def test_a_metrics_key_opens_nothing_else(server):
    assert server.get("/metrics", key="scraper-secret").ok
    assert server.get("/status", key="scraper-secret").status_code == 403
    assert refusal(server, chat("cuedirect"), key="scraper-secret").error["code"] == "metrics_only_key"


def test_a_limit_holds_across_processes_and_a_killed_one_frees_its_seats(server):
    wait_until(lambda: len(pids(server, "http")) == 2)
    first, second = pids(server, "http")
    with frozen(second):
        held = Pending(server, ENDLESS, "single-secret")
        wait_for_load(server, running=1, waiting=0)
        assert refusal(server, chat("cuedirect"), key="single-secret").status == 429
    with held, frozen(first):
        refused = refusal(server, chat("cuedirect"), key="single-secret")
        assert (refused.status, refused.error["code"]) == (429, "concurrency_limit")
        assert refused.headers["Retry-After"] == "1"
        kill(first)
        wait_for_load(server, running=0, waiting=0)
    assert server.ask(chat("cuedirect"), key="single-secret").content == COUNT


def test_a_caller_who_asks_again_at_once_finds_its_seat_free(server):
    for stream in (False, True) * 10:
        assert server.ask(chat("cuedirect"), stream, key="single-secret").content == COUNT
        assert refusal(server, chat("cuedirect", n=0), key="single-secret").status == 400


def test_prompts_and_keys_never_reach_the_log(server):
    server.ask(chat("cuedirect private"))
    refusal(server, chat("private", temperature="private"))
    refusal(server, raw("private", model="unknown"))
    refusal(server, raw("private"), key="wrong-secret")
    server.get("/v1/models?key=app-secret")
    for malformed in (b'private"}\r\n\r\n', b"GET / HTTP/1.1\r\nAuthorization Bearer app-secret\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
            client.sendall(malformed)
            with http.client.HTTPResponse(client) as response:
                response.begin()
                assert response.status == 400
    server.ask(chat("cuedirect"), headers={"X-Request-ID": "last"})
    assert log_line(server, "last")["key"] == "app"
    assert "Invalid request" in server.log
    assert [line for line in server.log.splitlines() if re.search("private|-secret|five six", line)] == []


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("http://site.example", None, 403),
        ("null", None, 403),
        ("http://127.0.0.1:1", None, 403),
        ("http://site.example:8000", "site.example:8000", 403),  # a site that points its name at loopback
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
    ],
)
def test_only_its_own_page_may_call_a_keyless_server(puppet, origin, host, status):
    headers = {"Origin": origin, "Host": host}
    response = puppet.request("POST", "/v1/chat/completions", json=chat("cuedirect"), headers=headers)
    assert response.status_code == status
    assert "Access-Control-Allow-Origin" not in response.headers
