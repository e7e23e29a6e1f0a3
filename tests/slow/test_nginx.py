"""Real nginx in front of real servers. Only the shipped files' addresses and paths are changed."""

import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPSConnection
from threading import Event

import pytest

from tests.support.harness import ROOT, Refused, Server, free_port, serving, sse_chunks, wait_until
from tests.support.scripts import COUNT, chat

KEY = "sk-a-secret-of-the-tests"
CHAT = "/v1/chat/completions"
ENDLESS = chat("cueramble", max_tokens=None, n=32)
SHIPPED_HOSTS = {"one-host": ["127.0.0.1:8000"], "several-hosts": ["llm-1.example.com:8000", "llm-2.example.com:8000"]}
MAIN = """daemon off; pid nginx.pid; error_log error.log info; {user} events {{}}
http {{ access_log off; gzip on; {temporary} include conf.d/*.conf; }}"""


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out tls.crt -subj /CN=test"
    command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "tls.crt"


@pytest.fixture
def nginx(certificate, tmp_path, monkeypatch):
    """Call it with the ports of one host or two."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip("nginx is not installed")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))

    def start(*ports):
        layout, port = "one-host" if len(ports) == 1 else "several-hosts", free_port()
        changes = {host: f"127.0.0.1:{ours}" for host, ours in zip(SHIPPED_HOSTS[layout], ports, strict=True)}
        changes |= {"listen 443": f"listen 127.0.0.1:{port}", "/etc/lastword": certificate.parent}
        changes |= {"/var/log/nginx": tmp_path}
        (tmp_path / "conf.d").mkdir()
        for name in ("lastword.conf", f"{layout}.conf"):
            text = (ROOT / "deploy/nginx" / name).read_text()
            text = re.sub("|".join(map(re.escape, changes)), lambda match: str(changes[match[0]]), text)
            assert set(re.findall(r"^ *(?:server|listen) ([^\s:{]+)", text, re.MULTILINE)) == {"127.0.0.1"}
            (tmp_path / "conf.d" / name).write_text(text)
        temporary = "".join(
            f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        user = "user root;" if os.geteuid() == 0 else ""  # `nobody` could not enter pytest's folder
        (tmp_path / "nginx.conf").write_text(MAIN.format(user=user, temporary=temporary))
        process = stack.enter_context(subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]))
        stack.callback(process.terminate)
        wait_until(lambda: process.poll() is not None or (tmp_path / "nginx.pid").exists())
        assert process.poll() is None
        return Server(f"https://127.0.0.1:{port}", process, tmp_path / "lastword.log", KEY)

    with ExitStack() as stack:
        yield start


def host(puppet_path, *arguments, port=None):
    options = ["--threads", 1, "--http-workers", 1, *arguments]
    return serving(puppet_path, *options, env={"LASTWORD_API_KEY": KEY}, key=KEY, port=port)


@pytest.fixture(scope="module")
def narrow_pair(puppet_path):
    """Two hosts, each of which is full while it holds one request."""
    with host(puppet_path, "--max-open-requests", 1) as first, host(puppet_path, "--max-open-requests", 1) as second:
        yield first, second


@pytest.fixture
def pair(narrow_pair):
    yield narrow_pair
    for server in narrow_pair:
        wait_until(lambda server=server: server.request("POST", CHAT, json={}).status_code == 400)


def port_of(server):
    return int(server.url.rpartition(":")[2])


def logged(server):
    return [json.loads(line) for line in server.log.splitlines() if line.startswith("{") and line.endswith("}")]


def runs(server):
    """How often each request generated there."""
    return Counter(line["request_id"] for line in logged(server) if line.get("completion_tokens"))


def route_of(proxy, request_id):
    """The hosts that nginx tried, in order."""
    (line,) = wait_until(lambda: [line for line in logged(proxy) if line["request_id"] == request_id])
    return [int(port) for port in re.findall(r"127\.0\.0\.1:(\d+)", line["hosts"])]


def session_on(proxy, server):
    """Headers that lead to `server`."""
    for number in range(100):
        session = {"X-Session-ID": f"session-{number}"}
        request_id = proxy.get("/v1/models", headers=session).headers["X-Request-ID"]
        if route_of(proxy, request_id) == [port_of(server)]:
            return session
    raise AssertionError("no session leads there")


@contextmanager
def full(server):
    """Hold the host's one place with a body that never comes."""
    head = f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9\r\n\r\n"
    with ExitStack() as stack:

        def occupy():
            stack.enter_context(socket.create_connection(("127.0.0.1", port_of(server)))).sendall(head.encode())
            return server.request("POST", CHAT, json={}).status_code == 503

        wait_until(occupy)
        yield


def refusal(proxy, body, **options):
    with pytest.raises(Refused) as caught:
        proxy.ask(body, **options)
    assert caught.value.headers["Content-Type"] == "application/json"
    return caught.value.status, caught.value.error["code"], caught.value.headers.get("Retry-After")


def test_replies_pass_unchanged(nginx, pair):
    proxy = nginx(port_of(pair[0]))
    assert proxy.both(chat("cuethink"), content=COUNT) == pair[0].ask(chat("cuethink"))


def test_every_token_arrives_without_waiting_for_the_next(nginx):
    """The host here sends a token only when the client has the one before, so any buffering is a deadlock."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(30)
        response = pool.submit(nginx(listener.getsockname()[1]).post, CHAT, {}, timeout=10)
        with listener.accept()[0] as upstream:
            upstream.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: {}\n\n")
            with response.result() as stream:
                chunks = sse_chunks(stream)
                assert next(chunks) == {}
                for token in range(5):
                    upstream.sendall(b'data: {"token": %d}\n\n' % token)
                    assert next(chunks) == {"token": token}


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_the_worker(nginx, pair, certificate, stream):
    server, headers = pair[0], {"X-Request-ID": f"left-{stream}", "Authorization": f"Bearer {KEY}"}
    trust = ssl.create_default_context(cafile=certificate)
    with closing(HTTPSConnection("127.0.0.1", port_of(nginx(port_of(server))), timeout=60, context=trust)) as client:
        client.request("POST", CHAT, json.dumps(ENDLESS | {"stream": stream}), headers)
        if stream:
            assert client.getresponse().readline().startswith(b"data: {")
        wait_until(lambda: server.workers()[0]["running"])  # so the token came while the reply was being made
    (line,) = wait_until(lambda: [line for line in logged(server) if line["request_id"] == f"left-{stream}"])
    assert (line["status"], line["error"]) == (499, "client_left")
    wait_until(lambda: server.workers()[0]["running"] == 0)


def test_errors_keep_their_json_and_retry_after(nginx, pair):
    proxy = nginx(*map(port_of, pair))
    assert refusal(proxy, chat("cueplain", temperature=-1)) == (400, "invalid_request", None)
    assert refusal(proxy, chat("cueplain"), key="wrong") == (401, "invalid_api_key", None)
    assert refusal(proxy, chat("cueplain", model="absent")) == (404, "model_not_found", None)
    assert refusal(proxy, chat("x" * (16 << 20))) == (413, "body_too_large", None)
    with full(pair[0]), full(pair[1]):
        for _ in range(4):  # also once nginx has marked both as failed
            assert refusal(proxy, chat("cueplain")) == (503, "too_many_open_requests", "1")
    assert proxy.ask(chat("cueplain")).content == COUNT


@pytest.mark.parametrize("hosts", [1, 2])
def test_with_no_host_up_the_error_is_json_and_invites_a_retry(nginx, hosts):
    proxy = nginx(*(free_port() for _ in range(hosts)))
    for _ in range(3):
        assert refusal(proxy, chat("cueplain")) == (503, "no_host", "1")


def test_a_session_stays_on_its_host_and_other_requests_spread(nginx, pair):
    proxy = nginx(*map(port_of, pair))

    def hosts_of(headers):
        ids = [proxy.get("/v1/models", headers=headers).headers["X-Request-ID"] for _ in range(30)]
        return {port for request_id in ids for port in route_of(proxy, request_id)}

    for server in pair:
        assert hosts_of(session_on(proxy, server)) == {port_of(server)}
    assert hosts_of({}) == set(map(port_of, pair))


def test_a_busy_host_passes_the_request_on(nginx, pair):
    proxy = nginx(*map(port_of, pair))
    headers = session_on(proxy, pair[0]) | {"X-Request-ID": "spilled"}
    with full(pair[0]):
        assert proxy.ask(chat("cueplain"), headers=headers).content == COUNT
    assert route_of(proxy, "spilled") == list(map(port_of, pair))
    wait_until(lambda: runs(pair[1])["spilled"] == 1)
    assert runs(pair[0])["spilled"] == 0


def test_a_refusal_before_a_large_body_is_read_does_not_look_like_a_lost_host(nginx, pair):
    proxy, body = nginx(port_of(pair[0])), b" " * (8 << 20)
    with full(pair[0]):
        for key, status in [(KEY, 503), ("wrong", 401)] * 20:  # many times, as the close races with nginx's write
            assert proxy.request("POST", CHAT, key, data=body).status_code == status


def test_a_killed_host_fails_its_own_requests_once_and_new_ones_succeed(nginx, pair, puppet_path):
    survivor = pair[0]
    with host(puppet_path) as doomed, ThreadPoolExecutor() as pool:
        proxy = nginx(port_of(doomed), port_of(survivor))
        session = session_on(proxy, doomed)
        lost = pool.submit(proxy.ask, ENDLESS, headers=session | {"X-Request-ID": "lost"})
        wait_until(lambda: doomed.workers()[0]["running"])
        os.killpg(doomed.process.pid, signal.SIGKILL)
        error = lost.exception()
        assert (error.status, error.error["code"], error.headers["x-should-retry"]) == (502, "host_lost", "false")
        assert route_of(proxy, "lost") == [port_of(doomed)]
    names = [f"after-{number}" for number in range(20)]
    for number, name in enumerate(names):
        headers = {"X-Request-ID": name} | (session if number % 2 else {})
        assert proxy.ask(chat("cueplain"), stream=number % 3 == 0, headers=headers).content == COUNT
    wait_until(lambda: runs(survivor)[names[-1]])
    assert [runs(survivor)[name] for name in ["lost", *names]] == [0] + [1] * len(names)


def test_a_rolling_restart_under_load_loses_no_request(nginx, puppet_path):
    ports, done, answered, ran = (free_port(), free_port()), Event(), [], Counter()
    proxy = nginx(*ports)

    def client(number):
        for turn in range(3000):
            name = f"{number}-{turn}"
            assert proxy.ask(chat("cueplain"), stream=turn % 2, headers={"X-Request-ID": name}).content == COUNT
            answered.append(name)
            if done.wait(0.02):
                return

    with ExitStack() as stack:

        def start(port):
            """With one reply at a time there is a queue, whose requests get 503 at the restart."""
            return stack.enter_context(host(puppet_path, "--max-running", 1, port=port))

        old, new = list(map(start, ports)), []
        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(client, number) for number in range(8)]

            def wait_for_traffic(server):
                wait_until(lambda: len(runs(server)) >= 10 or any(client.done() for client in clients))

            try:
                for server in old:
                    wait_for_traffic(server)
                    server.process.terminate()
                    assert server.process.wait(60) == 0
                    new.append(start(port_of(server)))
                wait_for_traffic(new[-1])
            finally:
                done.set()
        assert [client.result() for client in clients] == [None] * 8
        for server in new:
            server.process.terminate()
        for server in old + new:
            server.process.wait(60)
            assert len(runs(server)) >= 10
            ran += runs(server)
    assert ran == Counter(answered)


def test_prompts_and_keys_stay_out_of_the_logs(nginx, pair, tmp_path):
    proxy = nginx(port_of(pair[0]), free_port())
    for _ in range(8):  # enough for some to meet the host that is down, and so reach the error log
        proxy.ask(chat("cueplain privateword"))
    refusal(proxy, chat("privateword"), key="sk-mistyped")
    refusal(proxy, chat("privateword" * (2 << 20)))
    proxy.get(f"/v1/models?key={KEY}", auth=(KEY, ""), headers=session_on(proxy, pair[0]) | {"X-Request-ID": "last"})
    route_of(proxy, "last")
    errors = (tmp_path / "error.log").read_text()
    assert "too large body" in errors
    assert {"200", "401", "413"} <= {line["status"] for line in logged(proxy)}
    assert re.findall("privateword|sk-", proxy.log + errors) == []
