"""What a conversion writes, on tiny checkpoints."""

import json

import gguf
import numpy as np
import pytest

from app.hub import ModelError, pull
from app.hub.vocabulary import LLAMA3_SPLIT
from tests.support.hub_fakes import BYTE_LEVEL, TOKENIZER, llama_files, llama_weights, safetensors, write_files

WEIGHTS = llama_weights()


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda files: pull(str(write_files(tmp_path / "tiny", files)))


def fields(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def tensors(path):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def encoded(value):
    return json.dumps(value).encode()


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_sharded_weights_arrive_with_rotary_rows_paired(convert, dtype):
    shard_of = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(WEIGHTS)}
    files = llama_files() | {"model.safetensors": b"stale"}
    files["model.safetensors.index.json"] = encoded({"weight_map": shard_of})
    for shard in set(shard_of.values()):
        files[shard] = safetensors({name: WEIGHTS[name] for name in WEIGHTS if shard_of[name] == shard}, dtype)
    found = tensors(convert(files))
    paired = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    keys = WEIGHTS["model.layers.0.self_attn.k_proj.weight"][paired]
    assert found["blk.0.attn_k.weight"] == pytest.approx(keys, abs=0.005)
    assert found["output.weight"] == pytest.approx(WEIGHTS["lm_head.weight"], abs=0.005)
    # Rows of 48 do not fill Q8_0's blocks, so they stay exact.
    assert np.array_equal(found["blk.0.ffn_down.weight"], WEIGHTS["model.layers.0.mlp.down_proj.weight"])


def test_tied_embeddings_are_stored_once(convert):
    assert "output.weight" not in tensors(convert(llama_files(tie_word_embeddings=True)))


def test_the_recommended_sampling_is_kept(convert):
    recommended = {"temperature": 0.5, "top_k": 20, "top_p": None, "repetition_penalty": 1}
    found = fields(convert(llama_files() | {"generation_config.json": encoded(recommended)}))
    kept = {name.removeprefix("general.sampling."): value for name, value in found.items() if ".sampling." in name}
    assert kept == {"temp": 0.5, "top_k": 20, "penalty_repeat": 1}


def test_linear_rope_scaling(convert):
    found = fields(convert(llama_files(rope_scaling={"type": "linear", "factor": 4.0}, rope_theta=500)))
    assert [found[f"llama.rope.{key}"] for key in ("scaling.type", "scaling.factor", "freq_base")] == ["linear", 4, 500]


def test_llama3_rope_scaling_matches_transformers(convert):
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}
    path = convert(llama_files(rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}))
    assert tensors(path)["rope_freqs.weight"] == pytest.approx([1.0, 1.294, 7.6674, 8.0], rel=1e-4)


def test_vocabulary_template_and_end_tokens(convert):
    files = llama_files() | {"tokenizer_config.json": encoded({"chat_template": "old", "eos_token": "<end>"})}
    assert fields(convert(files))["tokenizer.chat_template"] == "old"
    files |= {"chat_template.jinja": b"new", "generation_config.json": encoded({"eos_token_id": [3, 4]})}
    found = {key.removeprefix("tokenizer.ggml."): value for key, value in fields(convert(files)).items()}
    assert found["tokenizer.chat_template"] == "new"
    assert (found["eos_token_id"], found["eot_token_id"], found["add_bos_token"]) == (3, 4, False)
    assert found["tokens"][2:6] == ["ab", "<end>", "<think>", "[PAD5]"]
    assert [gguf.TokenType(k).name for k in found["token_type"][2:6]] == ["NORMAL", "CONTROL", "USER_DEFINED", "UNUSED"]
    assert (found["pre"], found["merges"]) == ("gpt-2", ["a b"])


def test_llama3_tokenizer(convert):
    split = {"type": "Split", "pattern": {"Regex": LLAMA3_SPLIT}, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}
    tokenizer = TOKENIZER | {"pre_tokenizer": steps, "model": TOKENIZER["model"] | {"ignore_merges": True}}
    assert fields(convert(llama_files(tokenizer)))["tokenizer.ggml.pre"] == "llama-bpe"


def test_sentencepiece_scores_follow_the_merges(convert):
    vocab = {"<0x0A>": 0, "ab": 1, "ba": 2}
    tokenizer = {
        "pre_tokenizer": {"type": "Metaspace", "split": False, "prepend_scheme": "first"},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": ["b a", "a b"]},
    }
    found = fields(convert(llama_files(tokenizer)))
    assert (found["tokenizer.ggml.model"], found["tokenizer.ggml.add_space_prefix"]) == ("llama", True)
    assert found["tokenizer.ggml.scores"][:3] == [-2, -1, 0]
    assert found["tokenizer.ggml.token_type"][0] == gguf.TokenType.BYTE


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (llama_files(TOKENIZER | {"pre_tokenizer": {"type": "Whitespace"}}), "no known equal"),
        (llama_files(TOKENIZER | {"normalizer": {"type": "NFKC"}}), "no known equal"),
        (llama_files({}), "no tokenizer.json"),
        (llama_files(rope_scaling={"rope_type": "yarn"}), "'yarn' rope scaling"),
        (llama_files(hidden_act="relu"), "sets hidden_act to 'relu'"),
        (llama_files(quantization_config={"quant_method": "awq"}), "already quantized"),
        (llama_files(model_type="bert", architectures=["BertForSequenceClassification"]), "several labels"),
        (llama_files(num_hidden_layers=2), "incomplete.*model.layers.1"),
        (llama_files() | {"config.json": b"{"}, "damaged"),
        (llama_files() | {"model.safetensors": safetensors(WEIGHTS, "I32")}, "stored as I32"),
        (llama_files() | {"model.safetensors": safetensors(WEIGHTS)[:-64]}, "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_leaves_no_model(convert, tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        convert(files)
    assert {file.suffix for file in (tmp_path / "cache").rglob("*.gguf*")} <= {".lock"}


def test_a_conversion_is_reused_and_a_killed_one_is_not(convert, tmp_path):
    path = convert(llama_files())
    whole, made_ns = path.read_bytes(), path.stat().st_mtime_ns
    assert pull(str(tmp_path / "tiny")).stat().st_mtime_ns == made_ns
    path.rename(f"{path}.partial").write_bytes(whole[:1000])
    assert pull(str(tmp_path / "tiny")).read_bytes() == whole
