"""The BERT architecture, as an embedder or a cross-encoder, in llama.cpp's terms."""

from collections.abc import Iterator
from dataclasses import replace

import gguf
from gguf import PoolingType

from app.hub.checkpoint import Checkpoint, Floats, Tensor
from app.hub.errors import Unconvertible
from app.hub.vocabulary import add_wordpiece

# llama.cpp gives every token type 0, but a cross-encoder learnt to read the document as type 1. So the vocabulary
# is followed by a copy whose embeddings include the difference, and this key holds the distance between the two.
DOCUMENT_OFFSET_KEY = "lastword.document_token_offset"

POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
LAYER_MODULES = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}


def translate(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> dict[str, Tensor]:
    """Give `writer` the metadata and return the tensors."""
    checkpoint.require("architectures", ["BertModel"], ["BertForSequenceClassification"])
    checkpoint.require("hidden_act", "gelu", "gelu_new")
    checkpoint.require("position_embedding_type", "absolute")
    config = checkpoint.config
    ranks = config.get("architectures") == ["BertForSequenceClassification"]
    if ranks and len(config.get("id2label", ())) != 1:
        raise Unconvertible("it is a classifier with several labels, not a reranker with one score")
    marks_documents = ranks and config["type_vocab_size"] > 1
    writer.add_causal_attention(False)
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_pooling_type(PoolingType.RANK if ranks else _pooling(checkpoint))
    if length := checkpoint.read("sentence_bert_config.json").get("max_seq_length"):
        writer.add_uint32("lastword.max_seq_length", length)
    add_wordpiece(checkpoint, writer, size=config["vocab_size"] * (2 if marks_documents else 1))

    root = "bert." if ranks else ""
    words, types = (f"{root}embeddings.{table}_embeddings.weight" for table in ("word", "token_type"))
    tensors = {
        "token_embd.weight": checkpoint.tensor(words),
        "token_types.weight": replace(checkpoint.tensor(types), exact=True),
        "position_embd.weight": replace(checkpoint.tensor(f"{root}embeddings.position_embeddings.weight"), exact=True),
        **checkpoint.module(f"{root}embeddings.LayerNorm", "token_embd_norm"),
    }
    for layer in range(config["num_hidden_layers"]):
        for source, target in LAYER_MODULES.items():
            tensors |= checkpoint.module(f"{root}encoder.layer.{layer}.{source}", f"blk.{layer}.{target}")
    if ranks:
        tensors |= checkpoint.module("bert.pooler.dense", "cls") | checkpoint.module("classifier", "cls.output")
    if marks_documents:
        writer.add_uint32(DOCUMENT_OFFSET_KEY, config["vocab_size"])
        shape = (2 * config["vocab_size"], config["hidden_size"])
        tensors["token_embd.weight"] = Tensor(shape, _in_both_types(checkpoint, words, types))
    return tensors


def _in_both_types(checkpoint: Checkpoint, words: str, types: str) -> Iterator[Floats]:
    query_type, document_type, *_ = checkpoint.tensor(types, chunk_rows=1).chunks
    yield from checkpoint.tensor(words).chunks
    yield from (rows + (document_type - query_type) for rows in checkpoint.tensor(words).chunks)


def _pooling(checkpoint: Checkpoint) -> PoolingType:
    for module in checkpoint.read("modules.json"):
        if not module["type"].endswith((".Transformer", ".Pooling", ".Normalize")):
            raise Unconvertible(f"its embeddings pass through a {module['type']} module")
    # Sentence Transformers writes either one name or a flag for each mode, and takes the mean by default.
    settings = checkpoint.read("1_Pooling/config.json")
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on and "pooling_mode_" in key]
    mode = str(settings.get("pooling_mode") or " and ".join(flags) or "mean")
    if mode not in POOLINGS:
        raise Unconvertible(f"it pools by {mode}")
    return POOLINGS[mode]
