"""Files, folders and repos: which GGUF file MODEL leads to."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from app.hub import ModelError, pull
from tests.support.hub_fakes import commit_of, llama_files, write_files

SPLIT = [f"Q6_K/m-Q6_K-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
NAMES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.q4_k.gguf", "m-Q8_0.gguf", "m-BF16.gguf", "m-imatrix-IQ4_XS.gguf"]


def ggufs(*names):
    return {name: b"GGUF" + name.encode() for name in names}


@pytest.fixture(autouse=True)
def repo(hub):
    hub.repos["acme/m"] = {
        "main": ggufs(*NAMES, *SPLIT, "mmproj-F16.gguf", "imatrix.gguf"),
        "v1": ggufs("old-Q2_K.gguf", "old-Q8_0.gguf"),
    }


def test_a_file_keeps_the_name_of_its_link(tmp_path):
    write_files(tmp_path, ggufs("blob"))
    (tmp_path / "nice.gguf").symlink_to("blob")
    assert pull("nice.gguf") == tmp_path / "nice.gguf"


def test_any_part_of_a_split_or_its_folder_gives_the_first(tmp_path):
    write_files(tmp_path, ggufs(*SPLIT))
    assert {pull(model) for model in [*SPLIT, "Q6_K"]} == {tmp_path / SPLIT[0]}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models/typo.gguf", "no model at .*/models/typo.gguf"),
        ("./acme/m", "no model at"),
        ("llama", "no model at"),
        ("", "no model at an empty path"),
        ("page.gguf", "page.gguf is not a GGUF file"),
        (SPLIT[0], "00003-of-00003.gguf is missing"),
        ("notes", "neither a GGUF file nor config.json"),
    ],
)
def test_a_bad_path_is_explained_without_the_network(hub, tmp_path, model, message):
    write_files(tmp_path, {"page.gguf": b"<html>", "notes/todo": b"", **ggufs(*SPLIT[:2])})
    with pytest.raises(ModelError, match=message):
        pull(model)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":Q4_K", "m.q4_k.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":IQ4_XS", "m-imatrix-IQ4_XS.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
        ("@v1", "old-Q8_0.gguf"),
        (":Q2_K@v1", "old-Q2_K.gguf"),
    ],
)
def test_only_the_chosen_file_is_downloaded(suffix, name):
    path = pull(f"acme/m{suffix}")
    assert path.read_bytes() == b"GGUF" + name.encode()
    assert [file.name for file in path.parent.iterdir()] == [name]


def test_a_split_is_downloaded_whole_and_mended():
    first = pull("acme/m:Q6_K")
    parts = [first.parent.parent / name for name in SPLIT]
    parts[2].unlink()
    assert pull("acme/m:Q6_K") == parts[0]
    assert sorted(first.parent.iterdir()) == parts


def test_the_revision_may_be_given_apart_but_not_twice():
    assert pull("acme/m", "v1").name == "old-Q8_0.gguf"
    with pytest.raises(ModelError, match="Two revisions"):
        pull("acme/m@main", "v1")


def test_a_pulled_model_needs_no_request_and_does_not_move(hub):
    hub.repos["acme/tiny"] = {"main": llama_files()}
    paths = pull("acme/m"), pull("acme/tiny")
    hub.repos["acme/m"]["main"] = ggufs("new-Q4_K_M.gguf", "new-Q8_0.gguf")
    assert pull("acme/m:Q8_0").name == "new-Q8_0.gguf"
    hub.requests.clear()
    assert (pull("acme/m"), pull("acme/tiny")) == (pull("acme/m:q4_k_m@main"), pull("acme/tiny:Q8_0")) == paths
    assert hub.requests == []


def test_the_default_is_not_whichever_file_was_pulled_first():
    pull("acme/m:Q8_0")
    assert pull("acme/m").name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("acme/m:F16", "no F16 quantization. Name one of these: BF16, IQ4_XS, Q4_K, Q4_K_M, Q6_K, Q8_0.$"),
        ("acme/m:Q4", "no Q4 quantization"),
        ("acme/m@v9", "no branch, tag or commit 'v9'"),
        ("acme/typo", "Check the spelling"),
        ("acme/gated", "Accept its terms at https://huggingface.co/acme/gated"),
        ("acme/torn", "lacks Q6_K/m-Q6_K-00003"),
        ("acme/pickled", "neither GGUF files nor"),
        ("acme/tiny:Q4_K_M", "converts only to Q8_0"),
        ("acme/qwen", "architecture is 'qwen3'.*convert_hf_to_gguf.py"),
    ],
)
def test_a_bad_repo_is_explained_before_weights_are_downloaded(hub, model, message):
    repos = {
        "gated": ggufs("m.gguf"),
        "torn": ggufs(*SPLIT[:2]),
        "pickled": {"config.json": b"{}", "pytorch_model.bin": b""},
        "tiny": llama_files(),
        "qwen": llama_files(model_type="qwen3"),
    }
    hub.repos |= {f"acme/{name}": {"main": files} for name, files in repos.items()}
    hub.gated.add("acme/gated")
    with pytest.raises(ModelError, match=message) as caught:
        pull(model)
    assert "\n" not in str(caught.value)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize("offline", [False, True])
def test_no_network_is_explained(hub, monkeypatch, offline):
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(ModelError, match="Cannot reach Hugging Face"):
        pull("acme/m")


def test_racing_processes_convert_once_and_keep_stdout_clear(hub, tmp_path):
    hub.repos["acme/tiny"] = {"main": llama_files()}
    command = [sys.executable, "-c", "from app.hub import pull; print(pull('acme/tiny'))"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_DISABLE_PROGRESS_BARS": "0"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen(command, env=env, text=True, **pipes) for _ in range(2)]
    outputs = [process.communicate(timeout=60) for process in processes]
    path = tmp_path / "cache/lastword/converted/acme--tiny" / commit_of(llama_files()) / "tiny-Q8_0.gguf"
    assert [stdout for stdout, _ in outputs] == [f"{path}\n"] * 2
    assert sum("Converting" in stderr for _, stderr in outputs) == 1
