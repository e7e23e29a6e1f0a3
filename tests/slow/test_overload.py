import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.harness import serving, wait_until
from tests.support.operating import (
    ENDLESS,
    LONG,
    Pending,
    connect,
    frozen,
    log_line,
    loop_text,
    pids,
    refusal,
    wait_for_load,
)
from tests.support.scripts import COUNT, chat, raw

ANSWER = (200, " " + COUNT)
KEYS = """
batch = { key = "batch" }
peer = { key = "peer" }
urgent = { key = "urgent", priority = 10 }
"""


@pytest.fixture(scope="module")
def shared(puppet_path, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.toml").write_text(KEYS)
    bounds = ("--max-running", 2, "--max-queue-requests", 3, "--max-queue-tokens", 3000, "--max-open-requests", 8)
    times = ("--stall-timeout", 1, "--keepalive-interval", 0.1)
    with serving(puppet_path, *bounds, *times, "--keys-file", keys, "--http-workers", 1, key="batch") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(shared):
    wait_for_load(shared, running=0, waiting=0)
    return shared


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def fill(server, stack, queued, key="batch"):
    """Take both places, and then queue these bodies in order."""
    calls = [stack.enter_context(Pending(server, ENDLESS, key))]
    wait_for_load(server, running=2, waiting=0)
    for waiting, body in enumerate(queued, 1):
        calls.append(stack.enter_context(Pending(server, body, key)))
        wait_for_load(server, running=2, waiting=waiting)
    return calls


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_the_queued_are_served(server, stack, stream):
    running, *queued = fill(server, stack, [raw("cueraw")] * 3)
    refused = refusal(server, raw("cueraw"), stream=stream)
    assert (refused.status, refused.error["code"], refused.headers["Retry-After"]) == (503, "queue_full", "1")
    running.close()
    assert [call.outcome() for call in queued] == [ANSWER] * 3


def test_the_queue_is_bounded_in_prompt_tokens(server, stack):
    large = {"prompt": [65] * 2000, "max_tokens": 1}
    running, *_ = fill(server, stack, [])
    calls = [stack.enter_context(Pending(server, large, request_id="large")) for _ in range(2)]
    assert log_line(server, "large")["error"] == "queue_full"
    small = stack.enter_context(Pending(server, raw("cueraw")))
    wait_for_load(server, running=2, waiting=2)
    running.close()
    assert sorted(call.outcome()[0] for call in calls) == [200, 503]
    assert small.outcome() == ANSWER


def test_the_wait_and_the_whole_request_are_bounded_in_seconds(puppet_path, stack):
    with serving(puppet_path, "--max-running", 2, "--max-queue-seconds", 1, "--request-timeout", 5) as server:
        (running,) = fill(server, stack, [])
        refused = refusal(server, raw("cueraw"), stream=True)
        assert (refused.status, refused.error["code"], refused.headers["Retry-After"]) == (503, "queue_timeout", "1")
        with running.getresponse() as response:
            assert json.load(response)["choices"][-1]["finish_cause"] == "deadline"


@pytest.mark.parametrize("key", ["peer", "urgent"])
def test_a_batch_that_fills_everything_starves_no_other_caller(server, stack, key):
    *_, latest = fill(server, stack, [ENDLESS] * 3)
    assert server.ask(chat("cuedirect"), key=key).content == COUNT
    assert latest.outcome() == (503, "queue_full")


def test_a_lower_priority_waits(server, stack):
    (running,) = fill(server, stack, [], key="urgent")
    lower = stack.enter_context(Pending(server, raw("cueraw"), "batch"))
    wait_for_load(server, running=2, waiting=1)
    steps = server.workers()[0]["steps"]
    wait_until(lambda: server.workers()[0]["steps"] > steps + 100)
    wait_for_load(server, running=2, waiting=1)
    running.close()
    assert lower.outcome() == ANSWER


def test_a_preempted_reply_goes_on_where_it_stopped(server):
    preemptions = server.metric("vllm:num_preemptions_total")
    with Pending(server, LONG | {"n": 8}) as batch:
        wait_for_load(server, running=2, waiting=0)
        assert server.ask(chat("cuedirect"), key="urgent").content == COUNT
        with batch.getresponse() as response:
            assert [choice["text"] for choice in json.load(response)["choices"]] == [loop_text(500)] * 8
    assert server.metric("vllm:num_preemptions_total") > preemptions


def test_probes_answer_when_every_place_is_taken(server, stack):
    with frozen(*pids(server, "worker")):
        for _ in range(9):
            stack.enter_context(Pending(server, raw("cueraw"), request_id="crowd"))
        assert log_line(server, "crowd")["error"] == "too_many_open_requests"
        assert server.get("/health").ok
        assert server.get("/metrics").ok


def test_clients_that_never_close_hold_up_nobody(server, stack):
    for _ in range(30):  # gunicorn would wait 2 seconds for each of them, in turn
        stack.enter_context(connect(server)).sendall(b"GET /health HTTP/1.0\r\n\r\n")
    assert server.get("/health", timeout=20).ok


@pytest.mark.parametrize("sent", [b"POST /v1/comp", b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"])
def test_a_client_that_stalls_in_its_headers_is_dropped(server, sent):
    with connect(server) as client:
        client.sendall(sent)
        assert client.recv(1) == b""


def test_a_reader_that_stalls_loses_its_place(server):
    with Pending(server, ENDLESS | {"stream": True, "logprobs": 20}, request_id="stalled"):
        wait_until(lambda: "stalled" in server.log, 120)
        assert log_line(server, "stalled")["error"] == "client_left"
        wait_for_load(server, running=0, waiting=0)


def test_a_silent_stream_gets_comments(server):
    with server.post("/v1/completions", ENDLESS | {"stream": True}) as response, frozen(*pids(server, "worker")):
        assert b": keep-alive" in response.iter_lines(chunk_size=None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "generating"])
def test_a_client_that_leaves_frees_its_place_and_is_logged_once(server, stack, stage, stream):
    body, request_id = ENDLESS | {"stream": stream}, f"left-{stage}-{stream}"
    if stage == "queued":
        fill(server, stack, [])
    elif stage == "prefill":
        body |= {"prompt": [[token] * 3900 for token in range(65, 97)], "n": 1, "max_tokens": 1, "cache_prompt": False}
    with Pending(server, body, request_id=request_id):
        wait_for_load(server, running=2, waiting=stage == "queued")
    line = log_line(server, request_id)
    assert (line["status"], line["error"]) == (499, "client_left")
    wait_for_load(server, running=2 * (stage == "queued"), waiting=0)


def test_clients_that_leave_at_any_moment_leak_nothing(server):
    def descriptors():
        return [psutil.Process(*pids(server, kind)).num_fds() for kind in ("http", "worker")]

    before, logged = descriptors(), server.log.count('"hasty"')
    for number in range(100):
        with Pending(server, ENDLESS | {"stream": bool(number % 2)}, request_id="hasty") as call:
            if number % 4 == 1:
                call.sock.recv(1)
    wait_until(lambda: server.log.count('"hasty"') == logged + 100)
    wait_for_load(server, running=0, waiting=0)
    wait_until(lambda: all(now <= then for now, then in zip(descriptors(), before, strict=True)))
    assert len(os.listdir(f"/proc/{pids(server, 'http')[0]}/task")) < 60
    with ThreadPoolExecutor(5) as pool:
        assert [reply.content for reply in pool.map(server.ask, [chat("cuedirect")] * 5)] == [COUNT] * 5


def test_256_streams_are_held_with_the_default_bounds(puppet_path, stack):
    with serving(puppet_path, "--max-running", 2, "--threads", 1) as server:
        blocker = stack.enter_context(Pending(server, ENDLESS))
        wait_for_load(server, running=2, waiting=0)
        with ThreadPoolExecutor(256) as pool:
            replies = [pool.submit(server.ask, chat("cuedirect"), stream=True) for _ in range(256)]
            wait_until(lambda: server.workers()[0]["waiting"] == 256)
            assert server.get("/health").ok
            assert server.get("/ready").ok
            blocker.close()
            assert [reply.result().content for reply in replies] == [COUNT] * 256


def test_prompts_that_together_overfill_the_cache_all_complete(puppet_path):
    prompts = [f"{letter} " * 100 + "Say cueloop" for letter in "abcdefghijkl"]
    with serving(puppet_path, "--context-length", 1024, "--cache-tokens", 1024) as server:
        with ThreadPoolExecutor(12) as pool:
            replies = list(pool.map(lambda text: server.ask({"prompt": text, "max_tokens": 300}, True), prompts))
        assert [(reply.content, reply.tokens) for reply in replies] == [(loop_text(300), 300)] * 12
        assert server.metric("vllm:num_preemptions_total") > 0
