"""A loaded model: its weights on their devices, its metadata and its vocabulary."""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_void_p
from functools import cached_property
from typing import Any

import llama_cpp as C
import numpy as np

from workers.errors import StartupError
from workers.llama.devices import handle_of
from workers.llama.library import bind, first_error, forget_errors
from workers.model_file import ModelFile
from workers.plan import ON_CPU, Offload
from workers.text.vocabulary import TokenTable

POOLINGS = ("none", "mean", "cls", "last", "rank")  # in the order of llama.cpp's numbers
_SPLIT_MODES = {"layer": 1, "tensor": 3}
_EXPERT_TENSORS = r"^blk\.({layers})\.ffn_(up|down|gate|gate_up)_(ch)?exps"


class _Override(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


class _GgufOptions(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", c_void_p))


_cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", c_void_p)
_open_gguf = bind("gguf_init_from_file", c_void_p, c_char_p, _GgufOptions)
_find_tensor = bind("gguf_find_tensor", c_int64, c_void_p, c_char_p)
_close_gguf = bind("gguf_free", None, c_void_p)


class Model:
    def __init__(
        self,
        file: ModelFile,
        offload: Offload = ON_CPU,
        pooling: str = "auto",
        on_progress: Callable[[float], None] = lambda _: None,
        vocabulary_only: bool = False,
        measure_only: bool = False,
    ) -> None:
        """With `measure_only`, it and its contexts allocate nothing, and can say what they would."""

        def report(fraction: float, _: object) -> bool:
            on_progress(fraction)
            return True

        params = C.llama_model_default_params()
        params.vocab_only, params.no_alloc = vocabulary_only, measure_only
        # Mapped weights would change when the file is overwritten.
        params.load_mode, params.lazy_mode = C.LLAMA_LOAD_MODE_NONE, C.LLAMA_LAZY_MODE_OFF
        params.progress_callback = C.llama_progress_callback(report)
        self._arrays = _place(params, offload)  # llama.cpp keeps pointers to these
        forget_errors()
        path, parts = file.path, [part.encode() for part in file.parts]
        file.check_unchanged()
        handle = C.llama_model_load_from_splits((c_char_p * len(parts))(*parts), len(parts), params)
        file.check_unchanged()
        vocab = handle and C.llama_model_get_vocab(handle)
        if not handle or not vocab:
            raise StartupError(f"llama.cpp cannot load {path}: {first_error()}")
        self.handle, self.offload, self.file, self._vocab, self._pooling = handle, offload, file, vocab, pooling
        self.architecture = self.metadata("general.architecture")
        self.vocabulary_size = C.llama_vocab_n_tokens(vocab)
        self.is_wordpiece = C.llama_vocab_type(vocab) == C.LLAMA_VOCAB_TYPE_WPM
        self.trained_context = C.llama_model_n_ctx_train(handle)
        self.window: int = C.llama_model_n_swa(handle)
        self.is_recurrent = bool(C.llama_model_is_recurrent(handle))
        self.is_hybrid = bool(C.llama_model_is_hybrid(handle))
        if C.llama_model_is_diffusion(handle) or C.llama_model_has_encoder(handle) == C.llama_model_has_decoder(handle):
            raise StartupError(f"{path} is a {self.architecture} model, which does not continue text token by token.")

    def close(self) -> None:
        C.llama_model_free(self.handle)

    @property
    def needs_all_outputs(self) -> bool:
        """llama.cpp's graph for it ignores which tokens' logits are wanted, and returns a step's first ones."""
        return self.architecture == "cogvlm"

    @property
    def has_classifier(self) -> bool:
        return self.has_tensor("cls.weight", "cls.output.weight")

    @cached_property
    def pooling(self) -> str:
        """How a whole input becomes one vector, or `none` for a model that generates."""
        if self._pooling != "auto":
            return self._pooling
        if 0 < (declared := self.count("pooling_type")) < len(POOLINGS):
            return POOLINGS[declared]
        if self.metadata(f"{self.architecture}.attention.causal") != "false" and C.llama_model_has_decoder(self.handle):
            return "none"
        return "rank" if self.has_classifier else "mean"  # llama.cpp's converter declares none for a cross-encoder

    @property
    def pooled_width(self) -> int:
        return int((C.llama_model_n_cls_out if self.pooling == "rank" else C.llama_model_n_embd_out)(self.handle))

    def metadata(self, key: str) -> str:
        buffer = ctypes.create_string_buffer(256)
        C.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def count(self, key: str) -> int:
        """One of the architecture's own numbers, or 0."""
        return int(self.metadata(f"{self.architecture}.{key}") or 0)

    def has_tensor(self, *names: str) -> bool:
        found = False
        for part in self.file.parts:
            header = _open_gguf(part.encode(), _GgufOptions(no_alloc=True))
            found |= bool(header) and any(_find_tensor(header, name.encode()) >= 0 for name in names)
            _close_gguf(header)
        return found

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
        bos, eos, separator = C.llama_vocab_bos(vocab), C.llama_vocab_eos(vocab), C.llama_vocab_sep(vocab)
        return TokenTable(
            pieces=pieces,
            control=having(C.LLAMA_TOKEN_ATTR_CONTROL | C.LLAMA_TOKEN_ATTR_UNKNOWN),
            user_defined=having(C.LLAMA_TOKEN_ATTR_USER_DEFINED),
            end=frozenset(token for token in ids if C.llama_vocab_is_eog(vocab, token)),
            suppressed=tuple(suppressed[i] for i in range(count.value)),
            bos=bos,
            eos=eos,
            prefix=(bos,) * (self.is_wordpiece or C.llama_vocab_get_add_bos(vocab)),
            suffix=(separator,) if self.is_wordpiece else (eos,) * C.llama_vocab_get_add_eos(vocab),
            separator=(separator,) * (not self.is_wordpiece and C.llama_vocab_get_add_sep(vocab)),
        )


def _place(params: Any, offload: Offload) -> tuple[object, ...]:
    devices = (c_void_p * (len(offload.devices) + 1))(*map(handle_of, offload.devices))
    shares = (ctypes.c_float * C.llama_max_devices())(*offload.shares)
    pattern = _EXPERT_TENSORS.format(layers="|".join(map(str, offload.cpu_expert_layers))).encode()
    overrides = (_Override * 2)(_Override(pattern, _cpu_buffer_type()))
    params.devices, params.tensor_split = ctypes.addressof(devices), shares
    params.tensor_buft_overrides = ctypes.addressof(overrides) if offload.cpu_expert_layers else None
    params.n_gpu_layers, params.split_mode = offload.layers, _SPLIT_MODES[offload.split_mode]
    return devices, shares, pattern, overrides
