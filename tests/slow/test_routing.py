import pytest

from tests.support.harness import serving
from tests.support.operating import ENDLESS, Pending, kill, log_line, pids, refusal, wait_for_load
from tests.support.scripts import COUNT, chat, raw

CONFIG = """
http_workers = 1
threads = 1
max_running = 2

[[models]]
model = "{path}"
name = "pair"
aliases = ["gpt-4o"]
replicas = 2

[[models]]
model = "{path}"
name = "short"
context_length = 256
"""


@pytest.fixture(scope="module")
def shared(puppet_path, tmp_path_factory):
    (config := tmp_path_factory.mktemp("config") / "lastword.toml").write_text(CONFIG.format(path=puppet_path))
    with serving("--config", config) as server:
        yield server


@pytest.fixture
def server(shared):
    wait_for_load(shared, running=0, waiting=0)
    return shared


def replica_for(server, messages):
    with server.post("/v1/chat/completions", {"model": "pair", "messages": messages}) as response:
        usage = response.json()["usage"]
    return log_line(server, response.headers["X-Request-ID"])["replica"], usage


def turns(topic, count):
    question = {"role": "user", "content": f"{topic} is the topic. Say cuedirect"}
    return [question, *[{"role": "assistant", "content": COUNT}, question] * (count - 1)]


def test_each_name_reaches_its_model(server):
    listed = {model["id"]: (model["root"], model["max_model_len"]) for model in server.get("/v1/models").json()["data"]}
    assert listed == {"pair": ("pair", 4096), "gpt-4o": ("pair", 4096), "short": ("short", 256)}
    assert server.ask(raw("cueloop", model="gpt-4o", max_tokens=300)).cause == "max_tokens"
    assert server.ask(raw("cueloop", model="short", max_tokens=300)).cause == "context_window"
    assert "pair, gpt-4o, short" in refusal(server, chat("cuedirect")).error["message"]


def test_conversations_spread_out_and_each_returns_to_its_cache(server):
    firsts = [replica_for(server, turns(topic, 1)) for topic in range(10)]
    assert {home for home, _ in firsts} == {0, 1}
    kill(*pids(server, "http"))  # any HTTP process must find the same replica
    for topic, (home, first) in enumerate(firsts):
        again, second = replica_for(server, turns(topic, 2))
        assert again == home
        assert second["prompt_tokens_details"]["cached_tokens"] >= first["prompt_tokens"]


def test_a_new_conversation_takes_the_idle_replica_and_an_old_one_stays(server):
    homes = [replica_for(server, turns(topic, 1))[0] for topic in range(10)]
    with Pending(server, ENDLESS | {"model": "pair"}):
        wait_for_load(server, running=2, waiting=0)
        (busy,) = (worker["replica"] for worker in server.workers() if worker["running"])
        assert replica_for(server, turns(homes.index(busy), 1))[0] != busy
        with Pending(server, {"model": "pair", "messages": turns(homes.index(busy), 2)}):
            wait_for_load(server, running=2, waiting=1)


def test_a_queued_job_moves_to_the_other_replica(server):
    body = ENDLESS | {"model": "pair"}
    with Pending(server, body) as first:
        wait_for_load(server, running=2, waiting=0)
        with Pending(server, body) as second:
            wait_for_load(server, running=4, waiting=0)
            with Pending(server, raw("cueraw", model="pair"), request_id="moved") as queued:
                wait_for_load(server, running=4, waiting=1)
                (doomed,) = (worker for worker in server.workers() if worker["waiting"])
                kill(doomed["pid"])
                wait_for_load(server, running=2, waiting=1)
                first.close()
                second.close()
                assert queued.outcome() == (200, " " + COUNT)
    assert log_line(server, "moved")["replica"] == 1 - doomed["replica"]
