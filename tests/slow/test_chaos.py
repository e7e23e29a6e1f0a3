from tests.support import chaos
from tests.support.harness import processes_of, serving, wait_until
from tests.support.operating import pids, wait_for_clean_exit, wait_for_load


def test_every_request_ends_rightly_or_says_why_through_100_kills(puppet_path):
    with serving(puppet_path, *chaos.OPTIONS) as server:
        report = chaos.run(server, clients=64, kills=100)
        assert report.faults == []
        assert report.kills.total() == 100
        assert min(report.outcomes[outcome] for outcome in ("right", "worker_died", "broken")) > 0

        wait_until(lambda: [worker["up"] for worker in server.workers()] == [True, True])
        wait_for_load(server, running=0, waiting=0)
        wait_until(lambda: [len(pids(server, kind)) for kind in chaos.KINDS] == [2, 2, 1])
        assert len(processes_of(server)) == 6
        assert server.metric("vllm:generation_tokens_total") > 0
        server.process.terminate()
        assert wait_for_clean_exit(server) == 0
