"""Embedders and rerankers as other converters write them, and files that change under a running server."""

import os
import shutil
import signal

import gguf
import pytest

from app.hub import pull
from tests.server.test_embeddings import QUERY, SCORES, embed
from tests.support.harness import serving, wait_until
from tests.support.operating import failed_start
from tests.support.puppet import Script, write_puppet
from tests.support.random_models import write_random_model
from tests.support.rewriting import rewrite
from tests.support.scripts import CHATML, COUNT, END, TURN, chat
from tests.support.wires import refused


def foreign_reranker(path, without=()):
    """Ours, less the pooling key and the second copy of the vocabulary."""
    source = pull("cross-encoder/ms-marco-MiniLM-L6-v2")
    reader = gguf.GGUFReader(source)
    size = reader.fields["lastword.document_token_offset"].contents()
    fields = {
        name: reader.fields[name].contents()[:size] for name in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
    }
    fields |= dict.fromkeys(("lastword.document_token_offset", "bert.pooling_type"))
    words = next(tensor.data for tensor in reader.tensors if tensor.name == "token_embd.weight")
    return rewrite(source, path, fields, {"token_embd.weight": words[:size]} | dict.fromkeys(without))


def test_a_cross_encoder_without_our_offset_or_a_pooling_key_gets_the_reference_scores(tmp_path):
    with serving(foreign_reranker(tmp_path / "m.gguf"), "--threads", 1) as server:
        results = server.post(
            "/v1/rerank", {"query": QUERY, "documents": list(SCORES), "return_documents": True}
        ).json()
    assert {each["document"]["text"]: each["relevance_score"] for each in results["results"]} == pytest.approx(
        SCORES, 0.02
    )


def test_a_cross_encoder_that_has_lost_its_pooler_is_refused_with_the_remedy(tmp_path):
    assert "Name the model's own repo" in failed_start(
        foreign_reranker(tmp_path / "m.gguf", ["cls.weight", "cls.bias"])
    )


def test_a_bert_without_a_pooling_key_embeds_and_the_settings_choose_how_and_how_much(tmp_path):
    ours = pull("sentence-transformers/all-MiniLM-L6-v2")
    bare, config = rewrite(ours, tmp_path / "bare.gguf", {"bert.pooling_type": None}), tmp_path / "lastword.toml"
    tables = {"ours": (ours, ""), "bare": (bare, "truncate = true"), "cls": (bare, 'pooling = "cls"')}
    config.write_text(
        "".join(f'[[models]]\nname = "{name}"\nmodel = "{path}"\n{more}\n' for name, (path, more) in tables.items())
    )
    with serving("--config", config, "--threads", 1) as server:
        expected = embed(server, "word " * 254, model="ours")
        assert embed(server, "word " * 900, model="bare") == pytest.approx(expected, abs=1e-4)
        assert embed(server, "word " * 254, model="cls") != pytest.approx(expected, abs=0.01)
        with refused() as error:
            embed(server, "word " * 900, model="bare", truncate=False)
        assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("adds_bos", [False, True])
def test_token_ids_that_nothing_marks_as_the_models_own_are_embedded_only_when_the_caller_vouches(tmp_path, adds_bos):
    path = rewrite(
        write_random_model(tmp_path / "r.gguf", "llama"),
        tmp_path / "m.gguf",
        {"tokenizer.ggml.add_bos_token": adds_bos},
    )
    with serving(path, "--pooling", "last", "--threads", 1) as server:
        ids = server.post("/tokenize", {"prompt": "tide"}).json()["tokens"]
        with refused() as error:
            embed(server, [ids])
        assert "check_embedding_ctx_length" in error["message"]
        assert embed(server, [ids], add_special_tokens=False).tolist() == embed(server, "tide").tolist()


def restart_worker(server):
    os.kill(server.workers()[0]["pid"], signal.SIGKILL)


@pytest.fixture
def two_versions(puppet_path, tmp_path):
    write_puppet(other := tmp_path / "other.gguf", CHATML, [Script("cuedirect", TURN, "Another." + END)])
    return shutil.copy(puppet_path, tmp_path / "served.gguf"), other


def test_a_worker_that_restarts_after_a_move_serves_the_version_that_the_server_began_with(two_versions):
    served, other = two_versions
    with serving(served) as server:
        before = server.workers()[0]["file"]
        assert (before["path"], before["bytes"]) == (str(served), served.stat().st_size)
        other.replace(served)
        restart_worker(server)
        wait_until(lambda: server.workers()[0]["restarts"])
        assert (server.ask(chat("cuedirect")).content, server.workers()[0]["file"]) == (COUNT, before)


def test_overwriting_the_file_changes_no_reply_and_no_worker_loads_it(two_versions):
    served, other = two_versions
    with serving(served) as server:
        shutil.copy(other, served)
        assert server.ask(chat("cuedirect")).content == COUNT
        assert server.get("/health").ok
        restart_worker(server)
        wait_until(lambda: "was overwritten after the server started" in server.log)
        assert server.get("/ready").status_code == server.get("/health").status_code == 503
