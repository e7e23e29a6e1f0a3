"""One llama.cpp context: it runs steps, and holds what each sequence id has seen."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import llama_cpp as C
import numpy as np
from numpy.typing import NDArray

from workers.errors import StartupError
from workers.llama.library import first_error, forget_errors
from workers.llama.model import POOLINGS, Model
from workers.plan import ContextShape

Floats = NDArray[np.float32]
State = NDArray[np.uint8]
MAX_SEQUENCES = C.llama_max_parallel_sequences()
_CACHE_TYPES = {"f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2}  # ggml's numbers
_NO_ROOM = 1
_BYTES = ctypes.POINTER(ctypes.c_uint8)


class NoRoom(Exception):
    """The cache had too few free cells. It is as it was, except that a restored sequence may have lost its own."""


@dataclass
class Batch:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    sequence_ids: list[int] = field(default_factory=list)
    output_rows: list[int] = field(default_factory=list)

    def add(self, sequence_id: int, position: int, tokens: Sequence[int], outputs: int = 0) -> None:
        """Logits are wanted after the last `outputs` of the tokens."""
        self.tokens += tokens
        self.output_rows += range(len(self.tokens) - outputs, len(self.tokens))
        self.positions += range(position, position + len(tokens))
        self.sequence_ids += [sequence_id] * len(tokens)


class Context:
    """All sequences are in one cache, so that they can share a prefix without copying it."""

    launching: ClassVar[set["Context"]] = set()  # for another thread to see that a long step is under way

    def __init__(self, model: Model, shape: ContextShape, threads: int = 1) -> None:
        params = C.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.n_outputs_max = shape.cache_tokens, shape.sequences, shape.outputs
        params.n_batch = params.n_ubatch = size = shape.batch_tokens
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = _CACHE_TYPES[shape.cache_type]
        params.kv_unified, params.swa_full, params.no_perf = True, False, True
        params.embeddings, params.pooling_type = model.pooling != "none", POOLINGS.index(model.pooling)
        forget_errors()
        handle = C.llama_init_from_model(model.handle, params)
        if not handle:
            raise StartupError(
                f"No {shape.cache_type} cache of {shape.cache_tokens} tokens can be made: {first_error()}"
            )
        self.model, self.shape, self.handle = model, shape, handle
        self._memory: Any = C.llama_get_memory(handle)

        # llama_decode takes a step as arrays in one call. Its successor takes three calls for every token.
        self._tokens, self._positions, self._sequence_ids, self._ones = np.ones((4, size), np.int32)
        self._outputs, self._outputs_all = np.zeros(size, np.int8), model.needs_all_outputs
        self._output_rows: list[int] = []
        self._id_addresses = self._sequence_ids.ctypes.data + 4 * np.arange(size, dtype=np.uintp)
        self._batch: Any = C.llama_batch()
        arrays: dict[str, NDArray[Any]] = {"token": self._tokens, "pos": self._positions, "n_seq_id": self._ones}
        arrays.update(seq_id=self._id_addresses, logits=self._outputs)
        for name, array in arrays.items():
            setattr(self._batch, name, array.ctypes.data_as(type(getattr(self._batch, name))))

    def close(self) -> None:
        C.llama_free(self.handle)

    def set_threads(self, threads: int) -> None:
        C.llama_set_n_threads(self.handle, threads, threads)

    def launch(self, batch: Batch) -> None:
        """On a GPU, this returns before the step is done."""
        size = self._batch.n_tokens = len(batch.tokens)
        self._tokens[:size], self._positions[:size] = batch.tokens, batch.positions
        self._sequence_ids[:size] = batch.sequence_ids
        self._outputs[:size] = self._outputs_all
        self._outputs[batch.output_rows] = 1
        self._output_rows = batch.output_rows
        self.launching.add(self)
        status = C.llama_decode(self.handle, self._batch)
        self.launching.remove(self)
        if status:
            raise NoRoom if status == _NO_ROOM else RuntimeError(f"llama_decode returned {status}: {first_error()}")

    def collect(self) -> Floats:
        """Wait for the step. Returns a row of logits for each output, which is valid until the next launch."""
        if not (rows := self._output_rows):
            C.llama_synchronize(self.handle)
            return np.empty((0, 0), np.float32)
        count = self._batch.n_tokens if self._outputs_all else len(rows)
        logits = _view(C.llama_get_logits(self.handle), count, self.model.vocabulary_size)
        return logits[rows] if self._outputs_all else logits

    def pool(self, batch: Batch, embeddings: Floats | None = None) -> dict[int, Floats]:
        """Run one step of whole sequences, and return the pooled vector of each. `embeddings` replace its tokens."""
        if embeddings is not None:
            self._batch.token, self._batch.embd = None, embeddings.ctypes.data_as(type(self._batch.embd))
        self.launch(batch)
        ids, width = set(batch.sequence_ids), self.model.pooled_width
        vectors = {i: _view(C.llama_get_embeddings_seq(self.handle, i), 1, width)[0].copy() for i in ids}
        self.clear()
        return vectors

    def clear(self) -> None:
        if self._memory:
            C.llama_memory_clear(self._memory, False)

    def remove(self, sequence_id: int, position: int = 0) -> None:
        """Drop a sequence from `position` on. A recurrent state must not have passed that position, unless it is 0."""
        if not C.llama_memory_seq_rm(self._memory, sequence_id, position, -1):
            raise RuntimeError(f"llama.cpp could not cut a sequence at {position}")

    def share(self, source_id: int, target_id: int, start: int = 0, end: int = -1) -> None:
        """Some kinds of memory abort unless the whole sequence is shared."""
        C.llama_memory_seq_cp(self._memory, source_id, target_id, start, end)

    def first_position(self, sequence_id: int) -> int:
        """In a sliding window, the oldest that is still held, or -1."""
        return int(C.llama_memory_seq_pos_min(self._memory, sequence_id))

    def state_bytes(self, sequence_id: int, partial: bool = False) -> int:
        """A partial state is what cannot be cut back: the sliding window and the recurrent state."""
        return int(C.llama_state_seq_get_size_ext(self.handle, sequence_id, int(partial)))

    def save(self, sequence_id: int, partial: bool = False) -> State:
        state = np.empty(self.state_bytes(sequence_id, partial), np.uint8)
        address = state.ctypes.data_as(_BYTES)
        if C.llama_state_seq_get_data_ext(self.handle, address, len(state), sequence_id, int(partial)) != len(state):
            raise RuntimeError(f"llama.cpp could not save a sequence: {first_error()}")
        return state

    def restore(self, sequence_id: int, state: State, partial: bool = False) -> None:
        address = state.ctypes.data_as(_BYTES)
        if not C.llama_state_seq_set_data_ext(self.handle, address, len(state), sequence_id, int(partial)):
            raise NoRoom(first_error())


def _view(pointer: Any, rows: int, width: int) -> Floats:
    memory = (ctypes.c_float * (rows * width)).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(memory), np.float32).reshape(rows, width)
