"""The only module that touches llama.cpp. Callers keep to its limits, because it aborts rather than raises."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import llama_cpp as C
import numpy as np
from numpy.typing import NDArray

from workers.errors import StartupError
from workers.text.vocabulary import TokenTable

Floats = NDArray[np.float32]
MAX_SEQUENCES = C.llama_max_parallel_sequences()

log = logging.getLogger("lastword.llama")
_GGML_LOG_ERROR = 4
_errors: list[str] = []


@C.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _GGML_LOG_ERROR and len(_errors) < 8:
        _errors.append(line)
    log.debug("%s", line)


C.llama_log_set(_on_log, ctypes.c_void_p())


def _first_error() -> str:
    first = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return first


def supports_gpu() -> bool:
    return bool(C.llama_supports_gpu_offload())


def build_features() -> str:
    return str(C.llama_print_system_info().decode().strip(" |"))


class Model:
    def __init__(
        self,
        path: str,
        gpu_layers: int = 0,
        on_progress: Callable[[float], None] = lambda _: None,
        vocabulary_only: bool = False,
    ) -> None:
        def report(fraction: float, _: object) -> bool:
            on_progress(fraction)
            return True

        C.llama_backend_init()
        params = C.llama_model_default_params()
        params.n_gpu_layers, params.vocab_only = gpu_layers, vocabulary_only
        params.progress_callback = C.llama_progress_callback(report)
        _errors.clear()
        handle = C.llama_model_load_from_file(path.encode(), params)
        vocab = handle and C.llama_model_get_vocab(handle)
        if not handle or not vocab:
            raise StartupError(f"{path} is not a model that llama.cpp can load: {_first_error()}")
        self.handle, self._vocab = handle, vocab
        self.vocabulary_size = C.llama_vocab_n_tokens(vocab)
        self.trained_context = C.llama_model_n_ctx_train(handle)
        self.has_sliding_window = C.llama_model_n_swa(handle) > 0
        self.has_no_attention = C.llama_model_is_recurrent(handle)
        self.is_recurrent = self.has_no_attention or C.llama_model_is_hybrid(handle)
        self.pooling = int(self.metadata(f"{self.metadata('general.architecture')}.pooling_type") or 0)
        self.is_reranker = self.pooling == C.LLAMA_POOLING_TYPE_RANK
        self.pooled_width = (C.llama_model_n_cls_out if self.is_reranker else C.llama_model_n_embd_out)(handle)

    def metadata(self, key: str) -> str:
        buffer = ctypes.create_string_buffer(256)
        C.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def chat_template(self, name: str | None = None) -> str:
        return (C.llama_model_chat_template(self.handle, name.encode() if name else None) or b"").decode()

    def tokenize(self, text: str) -> list[int]:
        """Special tokens are parsed and none is added. Long text can overflow the stack: use a Vocabulary."""
        raw = text.encode()
        tokens = (C.llama_token * (len(raw) + 8))()
        count = C.llama_tokenize(self._vocab, raw, len(raw), tokens, len(tokens), False, True)
        if count < 0:  # a normaliser made the text longer
            tokens = (C.llama_token * -count)()
            count = C.llama_tokenize(self._vocab, raw, len(raw), tokens, len(tokens), False, True)
        return tokens[:count]

    def token_table(self) -> TokenTable:
        vocab, ids = self._vocab, range(self.vocabulary_size)
        buffer = ctypes.create_string_buffer(1 << 16)
        lengths = (C.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True) for token in ids)
        pieces = [ctypes.string_at(buffer, max(length, 0)) for length in lengths]
        attributes = np.array([C.llama_vocab_get_attr(vocab, token) for token in ids])

        def having(attribute: int) -> frozenset[int]:
            return frozenset(np.flatnonzero(attributes & attribute).tolist())

        count = ctypes.c_int32()
        suppressed = C.llama_vocab_get_suppress_tokens(vocab, ctypes.byref(count))
        is_wordpiece = C.llama_vocab_type(vocab) == C.LLAMA_VOCAB_TYPE_WPM
        bos, eos, separator = C.llama_vocab_bos(vocab), C.llama_vocab_eos(vocab), C.llama_vocab_sep(vocab)
        return TokenTable(
            pieces=pieces,
            control=having(C.LLAMA_TOKEN_ATTR_CONTROL | C.LLAMA_TOKEN_ATTR_UNKNOWN),
            user_defined=having(C.LLAMA_TOKEN_ATTR_USER_DEFINED),
            end=frozenset(token for token in ids if C.llama_vocab_is_eog(vocab, token)),
            suppressed=tuple(suppressed[i] for i in range(count.value)),
            bos=bos,
            eos=eos,
            prefix=(bos,) * (is_wordpiece or C.llama_vocab_get_add_bos(vocab)),
            suffix=(separator,) if is_wordpiece else (eos,) * C.llama_vocab_get_add_eos(vocab),
            separator=(separator,) * (not is_wordpiece and C.llama_vocab_get_add_sep(vocab)),
        )


@dataclass
class Batch:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    sequence_ids: list[int] = field(default_factory=list)
    output_rows: list[int] = field(default_factory=list)

    def add(self, sequence_id: int, start: int, tokens: Sequence[int], outputs: Sequence[int] = ()) -> None:
        """`outputs` are the positions, in order, after which logits are wanted."""
        self.output_rows += [len(self.tokens) + position - start for position in outputs]
        self.tokens += tokens
        self.positions += range(start, start + len(tokens))
        self.sequence_ids += [sequence_id] * len(tokens)


class Context:
    """One cache for all sequences, so that they can share a prefix without copying it."""

    def __init__(
        self, model: Model, cache_tokens: int, sequences: int, batch_tokens: int, threads: int, max_outputs: int = 0
    ) -> None:
        # llama.cpp gives away a cell that has left a sliding window unless two sequences hold it, and would later
        # attend past the gap without a word. So each sequence gets a twin, and then any prefix can be resumed.
        needs_twins = model.has_sliding_window and not model.is_recurrent and not model.pooling
        sequences = min(sequences, MAX_SEQUENCES // 2, batch_tokens // 2) if needs_twins else sequences
        self._twin_offset = sequences if needs_twins else 0
        params = C.llama_context_default_params()
        params.n_ctx, params.n_seq_max = cache_tokens, sequences + self._twin_offset
        params.n_batch = params.n_ubatch = batch_tokens
        params.n_outputs_max = max(max_outputs or batch_tokens, params.n_seq_max)
        params.n_threads = params.n_threads_batch = threads
        params.kv_unified = params.swa_full = params.no_perf = True
        params.embeddings = model.pooling > 0
        _errors.clear()
        handle = C.llama_init_from_model(model.handle, params)
        if not handle:
            raise StartupError(f"No context of {cache_tokens} tokens could be made: {_first_error()}")
        self.model, self._handle = model, handle
        self._memory = C.llama_get_memory(handle)
        self.cache_tokens, self.sequences, self.max_outputs = cache_tokens, sequences, max_outputs
        self.batch_tokens = min(batch_tokens, C.llama_n_ubatch(handle))

        # llama_decode takes a step as arrays in one call. Its successor takes three calls for every token.
        self._tokens, self._positions, self._sequence_ids, self._ones = np.ones((4, batch_tokens), np.int32)
        self._outputs = np.zeros(batch_tokens, np.int8)
        self._id_addresses = self._sequence_ids.ctypes.data + 4 * np.arange(batch_tokens, dtype=np.uintp)
        self._batch = C.llama_batch()
        arrays: dict[str, NDArray[Any]] = {"token": self._tokens, "pos": self._positions, "n_seq_id": self._ones}
        arrays.update(seq_id=self._id_addresses, logits=self._outputs)
        for name, array in arrays.items():
            setattr(self._batch, name, array.ctypes.data_as(type(getattr(self._batch, name))))

    def close(self) -> None:
        C.llama_free(self._handle)

    def set_threads(self, threads: int) -> None:
        C.llama_set_n_threads(self._handle, threads, threads)

    def decode(self, batch: Batch) -> Floats:
        """Run one step. Returns a row of logits for each output, which is valid until the next step."""
        self._run(batch)
        if self._twin_offset and self._memory:
            for sequence_id, start in dict(zip(batch.sequence_ids[::-1], batch.positions[::-1], strict=True)).items():
                C.llama_memory_seq_cp(self._memory, sequence_id, sequence_id + self._twin_offset, start, -1)
        if not batch.output_rows:
            C.llama_synchronize(self._handle)
            return np.empty((0, 0), np.float32)
        return _view(C.llama_get_logits(self._handle), len(batch.output_rows), self.model.vocabulary_size)

    def pool(self, batch: Batch) -> dict[int, Floats]:
        """Run one step of whole sequences, and return the pooled vector of each."""
        self._run(batch)
        ids, width = set(batch.sequence_ids), self.model.pooled_width
        vectors = {i: _view(C.llama_get_embeddings_seq(self._handle, i), 1, width)[0].copy() for i in ids}
        if self._memory:
            C.llama_memory_clear(self._memory, False)
        return vectors

    def _run(self, batch: Batch) -> None:
        size = self._batch.n_tokens = len(batch.tokens)
        self._tokens[:size], self._positions[:size] = batch.tokens, batch.positions
        self._sequence_ids[:size] = batch.sequence_ids
        self._outputs[:size] = 0
        self._outputs[batch.output_rows] = 1
        if status := C.llama_decode(self._handle, self._batch):
            raise RuntimeError(f"llama_decode returned {status}: {_first_error()}")

    def forget(self, sequence_id: int, start: int = 0) -> None:
        """Drop a sequence from `start` on. A recurrent model can only drop all of it."""
        assert self._memory
        for each_id in {sequence_id, sequence_id + self._twin_offset}:
            if not C.llama_memory_seq_rm(self._memory, each_id, start, -1):
                raise RuntimeError(f"llama.cpp could not cut a sequence at {start}")

    def share(self, source_id: int, target_id: int, length: int) -> None:
        assert self._memory
        for each_id in {target_id, target_id + self._twin_offset}:
            C.llama_memory_seq_cp(self._memory, source_id, each_id, 0, length)

    def state_bytes(self, sequence_id: int) -> int:
        return int(C.llama_state_seq_get_size(self._handle, C.llama_seq_id(sequence_id)))


def _view(pointer: Any, rows: int, width: int) -> Floats:
    memory = (ctypes.c_float * (rows * width)).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(memory), np.float32).reshape(rows, width)
