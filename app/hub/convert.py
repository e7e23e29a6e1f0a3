"""Write a checkpoint as a GGUF file, once."""

import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from huggingface_hub.utils.tqdm import tqdm

from app.hub import bert, llama
from app.hub.cache import cache_folder, drafting
from app.hub.checkpoint import Checkpoint, Tensor
from app.hub.errors import ModelError, Unconvertible

# By config.json's model_type, which for these is also llama.cpp's name for the architecture.
ARCHITECTURES = {"llama": (llama.translate, Kind.Q8_0), "bert": (bert.translate, Kind.F16)}


def convert(checkpoint: Checkpoint, name: str, key: str, quant: str = "") -> Path:
    """Return the conversion of `checkpoint`. `key` identifies its contents."""
    try:
        return _convert(checkpoint, name, key, quant)
    except (LookupError, ValueError, TypeError, AttributeError) as error:  # every value read is a stranger's JSON
        raise Unconvertible(f"the files in {checkpoint.folder} are damaged or incomplete ({error!r})") from error


def _convert(checkpoint: Checkpoint, name: str, key: str, quant: str) -> Path:
    config = checkpoint.config
    if (architecture := config.get("model_type")) not in ARCHITECTURES:
        raise Unconvertible(f"its architecture is {architecture!r}, and only Llama and BERT are converted")
    translate, kind = ARCHITECTURES[architecture]
    if quant not in ("", kind.name):
        raise ModelError(f"{name} has no GGUF files and converts only to {kind.name}. For {quant}, name a GGUF repo.")
    if config.get("quantization_config"):
        raise Unconvertible("its weights are already quantized in another format")
    target = cache_folder() / "converted" / key / f"{name}-{kind.name}.gguf"
    if target.exists():
        return target
    with drafting(target) as draft:
        if not target.exists():  # another process may have made it while this one waited
            writer = gguf.GGUFWriter(draft, architecture)
            writer.add_name(name)
            writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            writer.add_context_length(config["max_position_embeddings"])
            writer.add_embedding_length(config["hidden_size"])
            writer.add_feed_forward_length(config["intermediate_size"])
            writer.add_block_count(config["num_hidden_layers"])
            writer.add_head_count(config["num_attention_heads"])
            _write(draft, writer, translate(checkpoint, writer), kind)
    return target


def _write(path: Path, writer: gguf.GGUFWriter, tensors: dict[str, Tensor], preferred: Kind) -> None:
    kinds = {name: _storage(tensor, preferred) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name]))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kinds[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The writer takes only whole tensors, and a large vocabulary's embeddings run to gigabytes.
    with (
        path.open("ab") as stream,
        tqdm(tensors.items(), f"Converting to {preferred.name}") as progress,  # type: ignore[no-untyped-call]
    ):
        writer.write_padding(stream, stream.tell())
        for name, tensor in progress:
            stream.writelines(gguf.quantize(chunk, kinds[name]).tobytes() for chunk in tensor.chunks)
            writer.write_padding(stream, stream.tell())


def _storage(tensor: Tensor, preferred: Kind) -> Kind:
    if tensor.exact or len(tensor.shape) == 1:
        return Kind.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[preferred]
    return Kind.F16 if tensor.shape[-1] % block_size else preferred
