"""The Llama architecture, in llama.cpp's terms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gguf
import numpy as np

from app.hub.checkpoint import Checkpoint, Json, Tensor
from app.hub.errors import Unconvertible
from app.hub.vocabulary import add_bpe

ROTATED_MODULES = {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k"}
PLAIN_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def translate(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> dict[str, Tensor]:
    """Give `writer` the metadata and return the tensors."""
    checkpoint.require("architectures", ["LlamaForCausalLM"], ["LLaMAForCausalLM"])
    checkpoint.require("hidden_act", "silu")
    config = checkpoint.config
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    add_bpe(checkpoint, writer)
    _add_sampling(checkpoint.read("generation_config.json"), writer)

    tensors = _rope(config, head_size, writer)
    tensors |= checkpoint.module("model.embed_tokens", "token_embd")
    for layer in range(config["num_hidden_layers"]):
        for source, target in (ROTATED_MODULES | PLAIN_MODULES).items():
            names = f"model.layers.{layer}.{source}", f"blk.{layer}.{target}"
            if source in ROTATED_MODULES:
                tensors |= _paired(checkpoint.module(*names, chunk_rows=head_size), head_size)
            else:
                tensors |= checkpoint.module(*names)
    tensors |= checkpoint.module("model.norm", "output_norm")
    if not config.get("tie_word_embeddings"):  # given no output tensor, llama.cpp uses the embeddings
        tensors |= checkpoint.module("lm_head", "output")
    return tensors


def _paired(by_head: dict[str, Tensor], head_size: int) -> dict[str, Tensor]:
    """Transformers rotates a head's row i with row i + half; llama.cpp rotates neighbours."""
    order = np.arange(head_size).reshape(2, -1).T.ravel()
    return {name: replace(tensor, chunks=(head[order] for head in tensor.chunks)) for name, tensor in by_head.items()}


def _add_sampling(recommended: Json, writer: gguf.GGUFWriter) -> None:
    adders: dict[str, Callable[[Any], None]] = {
        "temperature": writer.add_sampling_temp,
        "top_p": writer.add_sampling_top_p,
        "top_k": writer.add_sampling_top_k,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for name, add in adders.items():
        if (value := recommended.get(name)) is not None:
            add(value)


def _rope(config: Json, head_size: int, writer: gguf.GGUFWriter) -> dict[str, Tensor]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}  # Transformers 4 and 5
    base = rope.get("rope_theta") or config.get("rope_theta", 10000.0)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(base)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            return {}
        case "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
            return {}
        case "llama3":
            # Pairs that turned often in the original context keep their speed; the slowest lose the whole factor.
            frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            speeds = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
            return {"rope_freqs.weight": Tensor(speeds.shape, [(1 / speeds).astype(np.float32)])}
        case other:
            raise Unconvertible(f"it uses {other!r} rope scaling")
