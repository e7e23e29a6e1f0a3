"""Draft heads, MTP heads and projectors are never taken for the model."""

import hashlib
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from app.hub import ModelError, ggufs, pull
from tests.support.peers import model_listings

TRUNK, HEAD = ["token_embd.weight", "blk.0.attn_norm.weight"], ["token_embd.weight", "blk.1.nextn.enorm.weight"]
# Heads that llama.cpp itself takes for the model.
MISTAKEN = re.compile(r"^(MTP|draft|speculative)/|-draft-|-DSpark-")
pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def made(tmp_path):
    def made(architecture="qwen35", tensors=TRUNK):
        writer = gguf.GGUFWriter(path := tmp_path / "made", architecture)
        writer.add_token_list(["a", "b"])
        writer.add_token_scores([0.0, 1.0])
        for name in dict.fromkeys(tensors):
            writer.add_tensor(name, np.zeros((2, 2), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()

    return made


def remember(tmp_path, name, quant=""):
    """A download and its record, as version 0.1.0 left them."""
    record = tmp_path / "cache/lastword/pulled/acme/m" / hashlib.sha256(f"{quant}@main".encode()).hexdigest()[:16]
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(hf_hub_download("acme/m", name))


def test_every_listing_that_llama_cpp_tests(monkeypatch):
    monkeypatch.setattr(ggufs, "first_part", str)  # there are only names to go by
    listings, agreed = list(model_listings()), 0
    for repo, files, plans in listings:
        offered = ggufs.models(files, repo)
        assert not {file for plan in plans for file in plan[3:]} & set(offered), repo
        assert not list(filter(MISTAKEN.search, offered)), repo
        for tag, theirs, *_ in plans:
            if theirs and not MISTAKEN.search(theirs):
                assert theirs in offered, repo
                if ggufs.quant_of(tag):
                    assert ggufs.quant_of(ggufs.pick(files, tag.upper(), repo, Path)) == ggufs.quant_of(theirs), repo
                    agreed += 1
            elif tag and not theirs:
                with pytest.raises(ModelError):
                    pytest.fail(f"{repo}:{tag} gave {ggufs.pick(files, tag.upper(), repo, Path)}")
    assert agreed > len(listings) > 150
    defaults = {"ggml-org/gpt-oss-120b-GGUF": "gpt-oss-120b-MXFP4", "test/subdir": "Q8_0/", "test/unsloth": "model-UD"}
    for repo, files, _ in listings:
        assert repo not in defaults or ggufs.pick(files, "", repo, Path).startswith(defaults.pop(repo))
    assert not defaults


def test_the_header_tells_a_model_with_an_mtp_head_from_a_head_alone(hub, made):
    whole, head = made(tensors=TRUNK + HEAD), made(tensors=HEAD)
    hub.repos["acme/m"] = {"main": {"m-MTP-Q4_K_M.gguf": head, "m-MTP-BF16.gguf": head, "m-MTP-Q6_K.gguf": whole}}
    assert pull("acme/m").name == "m-MTP-Q6_K.gguf"
    with pytest.raises(ModelError, match="no BF16 quantization"):
        pull("acme/m:BF16")


@pytest.mark.parametrize("architecture", ["clip", "dflash", "eagle3", "gemma4-assistant"])
def test_an_accessory_under_any_name_is_refused(made, tmp_path, architecture):
    (folder := tmp_path / "folder").mkdir()
    (folder / "m-Q4_K_M.gguf").write_bytes(made(architecture))
    with pytest.raises(ModelError, match="not a model"):
        pull("folder/m-Q4_K_M.gguf")
    with pytest.raises(ModelError, match="has no model"):
        pull("folder")
    (folder / "m-Q8_0.gguf").write_bytes(made())
    assert pull("folder").name == "m-Q8_0.gguf"


def test_a_small_model_that_is_published_for_drafting_is_a_model(hub, made):
    hub.repos["acme/m-DRAFT-0.6B"] = {"main": {"m-DRAFT-0.6B-Q4_0.gguf": made()}}
    assert pull("acme/m-DRAFT-0.6B").name == "m-DRAFT-0.6B-Q4_0.gguf"


@pytest.mark.parametrize("is_offline", [False, True])
@pytest.mark.parametrize("wrong", ["eagle3-m-Q8_0.gguf", "draft/m-Q8_0.gguf", "m-mtp-Q8_0.gguf"])
def test_a_wrong_choice_that_was_remembered_is_mended(hub, made, tmp_path, wrong, is_offline):
    hub.repos["acme/m"] = {"main": {wrong: made(tensors=HEAD if "mtp" in wrong else TRUNK), "m-MXFP4.gguf": made()}}
    remember(tmp_path, wrong)
    if is_offline:
        remember(tmp_path, "m-MXFP4.gguf", "MXFP4")
        hub.stop()
    assert pull("acme/m").name == "m-MXFP4.gguf"
    hub.requests.clear()
    assert (pull("acme/m").name, hub.requests) == ("m-MXFP4.gguf", [])


def test_a_wrong_choice_is_not_served_for_want_of_a_network(hub, made, tmp_path):
    hub.repos["acme/m"] = {"main": {"eagle3-m-Q8_0.gguf": made("eagle3"), "m-MXFP4.gguf": made()}}
    remember(tmp_path, "eagle3-m-Q8_0.gguf")
    hub.stop()
    with pytest.raises(ModelError, match="Cannot reach Hugging Face, and the model of acme/m is not on disk"):
        pull("acme/m")


def test_a_right_choice_that_was_remembered_stays(hub, made, tmp_path):
    hub.repos["acme/m"] = {"main": {"m-MTP-Q8_0.gguf": made(tensors=TRUNK + HEAD), "m-Q4_K_M.gguf": made()}}
    remember(tmp_path, "m-MTP-Q8_0.gguf")
    hub.requests.clear()
    assert (pull("acme/m").name, hub.requests) == ("m-MTP-Q8_0.gguf", [])
