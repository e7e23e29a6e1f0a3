"""Write GGUF models with random weights, in the architectures whose caches behave differently."""

import itertools
import string
from dataclasses import dataclass

import gguf
import numpy as np

from tests.support.rewriting import write_out
from tests.support.scripts import CHATML, CONTROL

# Plain attention, a sliding window, recurrent, two hybrids, a hybrid with a window, and a cache for each sequence.
ARCHITECTURES = ("llama", "gemma3", "mamba", "lfm2", "qwen35", "lfm2_window", "deepseek4")
WINDOW = 16
_STATE, _KERNEL = 16, 4
_Q8 = gguf.GGMLQuantizationType.Q8_0


@dataclass(frozen=True)
class Shape:
    width: int = 64
    layers: int = 6
    heads: int = 2
    kv_heads: int = 1
    hidden: int = 128
    vocabulary: int = 260
    context: int = 1024
    quantized: bool = False
    experts: int = 0
    window: int = WINDOW
    window_pattern: int = 2  # one layer in so many sees everything
    head: int = 0
    state: int = _STATE
    state_heads: tuple = (2, 2)  # of values and of keys

    @property
    def head_width(self):
        return self.head or self.width // self.heads


# The caches of Qwen3-8B, Gemma 3 27B and Qwen3.5-27B, with almost none of their weights.
_THIN = {"width": 32, "hidden": 32, "vocabulary": 288, "context": 131_072}
REAL_CACHES = {
    "llama": Shape(layers=36, heads=32, kv_heads=8, head=128, **_THIN),
    "gemma3": Shape(layers=62, heads=32, kv_heads=16, head=128, window=1024, window_pattern=6, **_THIN),
    "qwen35": Shape(layers=64, heads=24, kv_heads=4, head=256, state=128, state_heads=(48, 16), **_THIN),
}


def write_random_model(path, kind, shape=Shape(), seed=0):
    architecture = kind.partition("_")[0]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(0 if architecture == "mamba" else shape.heads)
    if shape.head:
        writer.add_key_length(shape.head)
        writer.add_value_length(shape.head)
    writer.add_layer_norm_rms_eps(1e-6)
    _add_tokenizer(writer, shape.vocabulary)
    final_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    tensors = {"token_embd.weight": (shape.vocabulary, shape.width), f"{final_norm}.weight": (shape.width,)}
    tensors["output.weight"] = tensors["token_embd.weight"]
    if architecture == "gpt2":
        tensors |= {"position_embd.weight": (shape.context, shape.width), "output_norm.bias": (shape.width,)}
    if architecture == "deepseek4":
        tensors |= {f"output_hc_{name}.weight": size for name, size in _hyper_connection(shape, 4, 1).items()}
    for index, layer in enumerate(globals()[f"_{kind}"](writer, shape)):
        for name, size in ({"attn_norm": (shape.width,)} | layer).items():
            tensors[f"blk.{index}.{name}" + ("" if "." in name or name in ("ssm_a", "ssm_d") else ".weight")] = size
    random = np.random.default_rng(seed)
    for name, size in tensors.items():
        values = random.standard_normal(size, np.float32) / np.float32(size[-1] ** 0.5)
        if "norm" in name:
            values += 1
        elif name.endswith("ssm_a"):
            values = -abs(values) / 8  # a slow decay, so that a wrong state shows for long
        elif name == "output.weight":
            values *= 3
        if shape.quantized and len(size) == 2:
            writer.add_tensor(name, gguf.quantize(values, _Q8), raw_dtype=_Q8)
        else:
            writer.add_tensor(name, values)
    write_out(writer)
    return path


def _add_tokenizer(writer, size):
    """Bytes, the chat markers, and then made-up words to fill the vocabulary."""
    spelling = gguf.vocab.bytes_to_unicode()
    space = spelling[ord(" ")]
    letters = (word for length in (1, 2, 3, 4) for word in itertools.product(string.ascii_lowercase, repeat=length))
    words = [space + "".join(word) for word in itertools.islice(letters, size - 256 - len(CONTROL))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*(spelling[byte] for byte in range(256)), *CONTROL, *words])
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    normal, control = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_types([normal] * 256 + [control] * len(CONTROL) + [normal] * len(words))
    writer.add_eos_token_id(256)
    writer.add_bos_token_id(256)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHATML.template)


def _attention(shape, queries=1, normed=True):
    width, keys, inner = shape.width, shape.kv_heads * shape.head_width, shape.heads * shape.head_width
    layer = {"attn_q": (queries * inner, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    norms = dict.fromkeys(("attn_q_norm", "attn_k_norm"), (shape.head_width,)) if normed else {}
    return layer | norms | {"attn_output": (width, inner)}


def _feed_forward(shape, *norms):
    up = (shape.hidden, shape.width)
    return {"ffn_gate": up, "ffn_up": up, "ffn_down": up[::-1]} | dict.fromkeys(norms, (shape.width,))


def _experts(writer, shape, count):
    writer.add_expert_count(count)
    writer.add_expert_used_count(count)  # all of them, so that rounding cannot flip a choice
    experts = {f"{name}_exps": (count, *size) for name, size in _feed_forward(shape).items()}
    return experts | {"ffn_gate_inp": (count, shape.width), "ffn_norm": (shape.width,)}


def _llama(writer, shape):
    writer.add_head_count_kv(shape.kv_heads)
    feed_forward = _experts(writer, shape, shape.experts) if shape.experts else _feed_forward(shape, "ffn_norm")
    return [_attention(shape, normed=False) | feed_forward] * shape.layers


def _gpt2(writer, shape):
    """Its positions are learnt."""
    writer.add_layer_norm_eps(1e-5)
    width, hidden = shape.width, shape.hidden
    layer = {"attn_qkv": (3 * width, width), "attn_output": (width, width), "ffn_norm": (width,)}
    layer |= {"ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    return [
        layer | {f"{name}.bias": size[:1] for name, size in layer.items()} | {"attn_norm.bias": (width,)}
    ] * shape.layers


def _cogvlm(writer, shape):
    attention = {"attn_qkv": (3 * shape.width, shape.width), "attn_output": (shape.width, shape.width)}
    vision = {f"vis_{name.removeprefix('ffn_')}": size for name, size in (attention | _feed_forward(shape)).items()}
    return [attention | vision | _feed_forward(shape, "ffn_norm")] * shape.layers


def _gemma3(writer, shape):
    writer.add_sliding_window_pattern(shape.window_pattern)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_sliding_window(shape.window)
    return [_attention(shape) | _feed_forward(shape, "ffn_norm", "post_attention_norm", "post_ffw_norm")] * shape.layers


def _add_state_space(writer, inner, rank, state=_STATE):
    writer.add_ssm_conv_kernel(_KERNEL)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)


def _mamba(writer, shape):
    inner, rank = 2 * shape.width, 4
    _add_state_space(writer, inner, rank)
    layer = {"ssm_in": (2 * inner, shape.width), "ssm_conv1d": (inner, _KERNEL), "ssm_x": (rank + 2 * _STATE, inner)}
    layer |= {"ssm_dt": (inner, rank), "ssm_a": (inner, _STATE), "ssm_out": (shape.width, inner)}
    return [layer | dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"), (inner,))] * shape.layers


def _lfm2(writer, shape):
    attends, width = [index % 3 == 2 for index in range(shape.layers)], shape.width
    writer.add_head_count_kv([shape.kv_heads * each for each in attends])
    writer.add_shortconv_l_cache(3)
    convolution = {"shortconv.conv.weight": (width, 3), "shortconv.in_proj.weight": (3 * width, width)}
    convolution["shortconv.out_proj.weight"] = (width, width)
    return [(_attention(shape) if each else convolution) | _feed_forward(shape, "ffn_norm") for each in attends]


def _lfm2_window(writer, shape):
    writer.add_sliding_window(shape.window)
    return _lfm2(writer, shape)


def _qwen35(writer, shape):
    (heads, groups), width = shape.state_heads, shape.width
    inner, mixed = heads * shape.state, (heads + 2 * groups) * shape.state
    _add_state_space(writer, inner, heads, shape.state)
    writer.add_ssm_group_count(groups)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    delta = {"attn_qkv": (mixed, width), "attn_gate": (inner, width), "ssm_conv1d": (mixed, _KERNEL)}
    delta |= {"ssm_dt.bias": (heads,), "ssm_a": (heads,), "ssm_beta": (heads, width), "ssm_alpha": (heads, width)}
    delta |= {"ssm_norm": (shape.state,), "ssm_out": (width, inner)}
    mixers = (_attention(shape, queries=2) if index % 4 == 3 else delta for index in range(shape.layers))
    return [mixer | _feed_forward(shape, "post_attention_norm") for mixer in mixers]


def _hyper_connection(shape, mixes, scales):
    return {"fn": (mixes, 4 * shape.width), "base": (mixes,), "scale": (scales,)}


def _compressor(prefix, shape, ratio, width):
    kept = width * (2 if ratio == 4 else 1)
    sizes = {"kv": (kept, shape.width), "gate": (kept, shape.width), "ape": (ratio, kept), "norm": (width,)}
    return {f"{prefix}_compressor_{name}": size for name, size in sizes.items()}


def _deepseek4(writer, shape):
    width, head, rank, indexer = shape.width, 64, 32, 128
    ratios = [(128, 4, 0)[index % 3] for index in range(shape.layers)]
    counts = {"attention.head_count_kv": 1, "attention.key_length": head, "attention.value_length": head}
    counts |= {"attention.q_lora_rank": rank, "attention.sliding_window": shape.window, "rope.dimension_count": 32}
    counts |= {
        "attention.indexer.head_count": 2,
        "attention.indexer.key_length": indexer,
        "attention.indexer.top_k": 4096,
    }
    counts |= {"attention.output_group_count": 1, "attention.output_lora_rank": rank, "hash_layer_count": 0}
    counts |= {"expert_feed_forward_length": shape.hidden, "expert_shared_count": 1, "expert_gating_func": 4}
    counts |= {"hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 2}
    for key, count in counts.items():
        writer.add_uint32(f"deepseek4.{key}", count)
    amounts = {"expert_weights_scale": 1, "swiglu_clamp_exp": 10, "hyper_connection.epsilon": 1e-6}
    for key, amount in (amounts | {"attention.compress_rope_freq_base": 10_000}).items():
        writer.add_float32(f"deepseek4.{key}", amount)
    writer.add_bool("deepseek4.expert_weights_norm", True)
    writer.add_array("deepseek4.attention.compress_ratios", ratios)
    layer = {
        "attn_sinks": (shape.heads,),
        "attn_q_a": (rank, width),
        "attn_q_a_norm": (rank,),
        "attn_kv": (head, width),
    }
    layer |= {"attn_q_b": (shape.heads * head, rank), "attn_kv_a_norm": (head,), "attn_output_b": (width, rank)}
    layer |= {"attn_output_a": (rank, shape.heads * head), "exp_probs_b.bias": (2,)} | _experts(writer, shape, 2)
    layer |= {f"{name}_shexp": size for name, size in _feed_forward(shape).items()}
    for part in ("attn", "ffn"):
        layer |= {f"hc_{part}_{name}": size for name, size in _hyper_connection(shape, 24, 3).items()}
    indexing = {"indexer.proj.weight": (2, width), "indexer.attn_q_b.weight": (2 * indexer, rank)}
    indexing |= _compressor("indexer", shape, 4, indexer)
    return [
        layer | (_compressor("attn", shape, ratio, head) if ratio else {}) | (indexing if ratio == 4 else {})
        for ratio in ratios
    ]
