"""Write GGUF models with random weights, in the architectures whose caches behave differently."""

import itertools
import string
from dataclasses import dataclass

import gguf
import numpy as np

from tests.support.cast import CHATML, CONTROL

ARCHITECTURES = ("llama", "gemma3", "mamba", "lfm2", "qwen35")  # plain, sliding-window, recurrent, and two hybrids
WINDOW = 16
_STATE, _KERNEL = 16, 4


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

    @property
    def head_width(self):
        return self.width // self.heads


def write_random_model(path, architecture, shape=Shape(), seed=0):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(0 if architecture == "mamba" else shape.heads)
    writer.add_layer_norm_rms_eps(1e-6)
    _add_tokenizer(writer, shape.vocabulary)
    final_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    tensors = {"token_embd.weight": (shape.vocabulary, shape.width), f"{final_norm}.weight": (shape.width,)}
    tensors["output.weight"] = tensors["token_embd.weight"]
    for index, layer in enumerate(globals()[f"_{architecture}"](writer, shape)):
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
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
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
    width, keys = shape.width, shape.kv_heads * shape.head_width
    layer = {"attn_q": (queries * width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    norms = dict.fromkeys(("attn_q_norm", "attn_k_norm"), (shape.head_width,)) if normed else {}
    return layer | norms | {"attn_output": (width, width)}


def _feed_forward(shape, *norms):
    up = (shape.hidden, shape.width)
    return {"ffn_gate": up, "ffn_up": up, "ffn_down": up[::-1]} | dict.fromkeys(norms, (shape.width,))


def _llama(writer, shape):
    writer.add_head_count_kv(shape.kv_heads)
    return [_attention(shape, normed=False) | _feed_forward(shape, "ffn_norm")] * shape.layers


def _gemma3(writer, shape):
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_sliding_window(WINDOW)
    return [_attention(shape) | _feed_forward(shape, "ffn_norm", "post_attention_norm", "post_ffw_norm")] * shape.layers


def _add_state_space(writer, inner, rank):
    writer.add_ssm_conv_kernel(_KERNEL)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(_STATE)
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


def _qwen35(writer, shape):
    heads, width = 2, shape.width
    inner = heads * _STATE
    _add_state_space(writer, inner, heads)
    writer.add_ssm_group_count(heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    delta = {"attn_qkv": (3 * inner, width), "attn_gate": (inner, width), "ssm_conv1d": (3 * inner, _KERNEL)}
    delta |= {"ssm_dt.bias": (heads,), "ssm_a": (heads,), "ssm_beta": (heads, width), "ssm_alpha": (heads, width)}
    delta |= {"ssm_norm": (_STATE,), "ssm_out": (width, inner)}
    mixers = (_attention(shape, queries=2) if index % 4 == 3 else delta for index in range(shape.layers))
    return [mixer | _feed_forward(shape, "post_attention_norm") for mixer in mixers]
