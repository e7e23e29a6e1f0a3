"""Random layers under a real vocabulary of 151,936 tokens. It says plain words, about as surely as a trained model."""

import gguf
import numpy as np

from tests.support.peers import real_vocabulary
from tests.support.rewriting import write_out

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_wide_model(path, seed, width=32, layers=1):
    source, writer = gguf.GGUFReader(real_vocabulary("qwen2")), gguf.GGUFWriter(path, "llama")
    for name, field in source.fields.items():
        if name.startswith("tokenizer.ggml."):
            writer.add_key_value(name, field.contents(), *field.types)
    writer.add_chat_template(_TEMPLATE)
    writer.add_context_length(32_768)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(width)
    writer.add_head_count(max(1, width // 128))
    writer.add_layer_norm_rms_eps(1e-6)
    tokens = source.fields["tokenizer.ggml.tokens"].contents()
    is_word = np.array([token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha() for token in tokens])
    normal = np.random.default_rng(seed).standard_normal
    embedding, output = normal((2, len(tokens), width), np.float32)
    output *= 1.1 * (32 / width) ** 0.5
    embedding[:, 0], output[:, 0] = 3 * layers**0.5, np.where(is_word, 0, -8)  # one place weighs against the rest
    tensors = {"token_embd": embedding, "output": output, "output_norm": np.ones(width, np.float32)}
    for layer in range(layers):
        tensors |= dict.fromkeys((f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"), np.ones(width, np.float32))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            scale = np.float32((3 if name == "attn_q" else 1) / width**0.5)
            tensors[f"blk.{layer}.{name}"] = normal((width, width), np.float32) * scale
        tensors[f"blk.{layer}.attn_output"][0] = tensors[f"blk.{layer}.ffn_down"][0] = 0
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    write_out(writer)
    return path
