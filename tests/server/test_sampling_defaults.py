import pytest

from tests.support.harness import serving
from tests.support.random_models import write_random_model
from tests.support.rewriting import rewrite

RECOMMENDED = {"temp": 0.5, "top_k": 1, "top_p": 0.75, "min_p": -1.0, "penalty_repeat": "high"}
BODY = {"prompt": "a", "max_tokens": 30, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommending")
    fields = {f"general.sampling.{key}": value for key, value in RECOMMENDED.items()}
    path = rewrite(write_random_model(folder / "r.gguf", "llama"), folder / "m.gguf", fields)
    with serving(path, "--temperature", 3, "--threads", 1) as server:
        yield server


def test_the_settings_outrank_the_file_and_a_recommendation_out_of_range_is_passed_over(server):
    assert server.workers()[0]["sampling"] == {"temperature": 3, "top_k": 1, "top_p": 0.75}
    response = server.post("/v1/responses", {"input": "a", "max_output_tokens": 1, "top_p": 1}).json()
    assert (response["temperature"], response["top_p"]) == (3, 1)


def test_a_request_gets_the_defaults_for_only_the_fields_that_it_leaves_out(server):
    def tokens(**fields):
        return server.ask(BODY | {"seed": 1} | fields).token_ids

    assert tokens() == tokens(top_k=None) == tokens(temperature=0)
    assert tokens(top_k=0) == tokens(top_k=-1, temperature=3, top_p=0.75) != tokens()
    assert tokens(top_k=0, temperature=1) != tokens(top_k=0)


def test_a_seed_of_minus_one_is_random(server):
    body = BODY | {"top_k": 0, "seed": -1}
    assert server.ask(body).token_ids != server.ask(body).token_ids
