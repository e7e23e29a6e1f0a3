import pytest

from tests.support.harness import serving, wait_until
from tests.support.operating import ENDLESS, frozen, kill, log_line, pids, refusal
from tests.support.scripts import chat


@pytest.fixture(scope="module")
def server(puppet_path):
    with serving(puppet_path, "--http-workers", 2) as server:
        wait_until(lambda: len(pids(server, "http")) == 2)
        yield server


@pytest.mark.thorough
def test_counts_add_up_across_processes_and_outlive_them(server):
    replies = []
    for number, pid in enumerate(pids(server, "http")):
        with frozen(pid):
            for body in (chat("cuedirect"), chat("cuethink", max_tokens=5), chat("cuedirect", stop="three")):
                replies.append(server.ask(body, stream=bool(number)))
            refusal(server, chat("cuedirect", model="absent"))
            wait_until(lambda: server.metric("lastword_key_requests_total") == 4 * (number + 1))  # noqa: B023
    steps = wait_until(lambda: server.workers()[0]["steps"])
    for pid in pids(server, "http"):
        kill(pid)
    assert server.workers()[0]["steps"] >= steps

    prompt, generated = sum(reply.prompt_tokens for reply in replies), sum(reply.tokens for reply in replies)
    expected = [
        ("vllm:prompt_tokens_total", {"model_name": "puppet"}, prompt),
        ("vllm:generation_tokens_total", {}, generated),
        ("vllm:request_generation_tokens_sum", {}, generated),
        ("vllm:prefix_cache_queries_total", {}, prompt),
        ("vllm:prefix_cache_hits_total", {}, sum(reply.cached_tokens for reply in replies)),
        ("vllm:request_success_total", {"finished_reason": "stop"}, 4),
        ("vllm:time_to_first_token_seconds_count", {}, 6),
        ("vllm:request_queue_time_seconds_count", {}, 6),
        ("vllm:e2e_request_latency_seconds_count", {}, 6),
        ("lastword_endings_total", {"cause": "stop_string"}, 2),
        ("lastword_reasoning_only_replies_total", {}, 2),
        ("lastword_refusals_total", {"reason": "model_not_found"}, 2),
        ("lastword_interruptions_total", {}, 0),
        ("lastword_key_requests_total", {"key": "anonymous", "status": "200"}, 6),
        ("lastword_key_tokens_total", {"key": "anonymous", "kind": "completion"}, generated),
        ("lastword_worker_up", {"engine": "0"}, 1),
    ]
    assert [(name, labels, server.metric(name, **labels)) for name, labels, _ in expected] == expected


def test_a_process_killed_while_making_its_file_breaks_no_scrape(server):
    (folder,) = server.log_path.parent.glob("lastword-*")
    (folder / "counter_1.db").touch()
    assert server.metric("lastword_worker_up") == 1


def test_gauges_follow_the_load(server):
    with server.post("/v1/completions", ENDLESS | {"stream": True, "n": 3}):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 3)
        wait_until(lambda: 0 < server.metric("vllm:kv_cache_usage_perc") < 1)
    wait_until(lambda: server.metric("lastword_interruptions_total", reason="client_left") == 1)
    wait_until(lambda: server.metric("vllm:num_requests_running") == server.metric("vllm:kv_cache_usage_perc") == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_gets_one_line(server, stream):
    request_id = f"trace-{stream}"
    reply = server.ask(chat("cuedirect", colour="red"), stream, headers={"X-Request-ID": request_id})
    expected = {"route": "/v1/chat/completions", "status": 200, "model": "puppet", "finish_cause": "end_of_turn"}
    expected |= {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.tokens, "unknown_fields": ["colour"]}
    assert expected.items() <= log_line(server, request_id).items()


@pytest.mark.parametrize("sent", [None, "two words", "x" * 201])
def test_a_refusal_gets_one_line_under_an_id_of_ours(server, sent):
    refused = refusal(server, chat("cuedirect", n=0), headers={"X-Request-ID": sent})
    assert refused.headers["X-Request-ID"].startswith("req_")
    assert log_line(server, refused.headers["X-Request-ID"])["status"] == 400
