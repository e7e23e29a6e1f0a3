"""A model in Hugging Face layout, read a few rows at a time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from app.hub.errors import Unconvertible

Floats = NDArray[np.float32]
Json = dict[str, Any]

# All that a conversion reads besides the weights.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)
CHUNK_ROWS = 256


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    chunks: Iterable[Floats]  # consecutive rows, read only when they are written
    exact: bool = False  # keep it in F32


@dataclass
class Checkpoint:
    folder: Path
    fetch: Callable[[str], Path]  # called late, so that a model is refused before its weights are downloaded

    def read(self, name: str) -> Any:
        """Parse one of the JSON files; one that is absent is empty."""
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else {}

    @cached_property
    def config(self) -> Json:
        return dict(self.read("config.json"))

    @cached_property
    def weights(self) -> dict[str, LocalTensor]:
        shards = set(self.read("model.safetensors.index.json").get("weight_map", {}).values()) or {"model.safetensors"}
        return {
            name: weight
            for shard in sorted(shards)
            for name, weight in SafetensorsLocal(self.fetch(shard)).tensors.items()
        }

    def tensor(self, name: str, chunk_rows: int = CHUNK_ROWS) -> Tensor:
        weight = self.weights[name]
        if weight.dtype not in ("BF16", "F16", "F32"):
            raise Unconvertible(f"{name} is stored as {weight.dtype}, not as BF16, F16 or F32")
        return Tensor(weight.shape, _chunks(weight, chunk_rows))

    def module(self, source: str, target: str, chunk_rows: int = CHUNK_ROWS) -> dict[str, Tensor]:
        """Return a module's weight and, if it has one, its bias, under the name `target`."""
        kinds = ["weight", "bias"] if f"{source}.bias" in self.weights else ["weight"]
        return {f"{target}.{kind}": self.tensor(f"{source}.{kind}", chunk_rows) for kind in kinds}

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a setting that llama.cpp's graph would silently ignore. The first allowed value is the default."""
        if self.config.get(key, allowed[0]) not in allowed:
            raise Unconvertible(f"its config.json sets {key} to {self.config[key]!r}")


def _chunks(weight: LocalTensor, chunk_rows: int) -> Iterator[Floats]:
    kind = gguf.GGMLQuantizationType[weight.dtype]
    rows, *row_shape = weight.shape
    row_bytes = math.prod(row_shape) * gguf.GGML_QUANT_SIZES[kind][1]
    with open(weight.data_range.filename, "rb") as stream:
        stream.seek(weight.data_range.offset)
        for start in range(0, rows, chunk_rows):
            size = min(chunk_rows, rows - start) * row_bytes
            if len(data := stream.read(size)) < size:
                raise ValueError(f"{weight.data_range.filename} is cut short")
            yield gguf.dequantize(np.frombuffer(data, np.uint8), kind).reshape(-1, *row_shape)
