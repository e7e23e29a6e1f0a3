"""llama.cpp as a whole: its log, its build, and the functions that llama-cpp-python leaves unbound."""

import ctypes
import logging
import os
import re
from collections import deque
from typing import Any

import llama_cpp as C

log = logging.getLogger("lastword.llama")
_LEVELS = {3: logging.WARNING, 4: logging.ERROR}  # ggml's numbers
# llama.cpp takes the whole cache for one sequence's context, and remarks on a pooling that we chose on purpose.
_MISLEADING = re.compile("possible training context overflow|model default pooling_type")
_errors: deque[str] = deque(maxlen=8)


@C.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(ggml_level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    level = logging.DEBUG if _MISLEADING.search(line) else _LEVELS.get(ggml_level, logging.DEBUG)
    if level == logging.ERROR:
        _errors.append(line)
    if line:
        log.log(level, "llama.cpp: %s", line)


def forget_errors() -> None:
    _errors.clear()


def first_error() -> str:
    """Later errors only report the first one's consequences."""
    first = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return first


def bind(name: str, result: Any, *arguments: Any) -> Any:
    """A function of llama.cpp's, or of the ggml libraries that it has loaded."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, C.llama_cpp._lib))


def build_features() -> str:
    return str(C.llama_print_system_info().decode().strip(" |"))


C.llama_log_set(_on_log, ctypes.c_void_p())
C.llama_backend_init()
if _backend := os.environ.get("GGML_BACKEND_PATH"):  # ggml's own variable, which it reads only in some builds
    bind("ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(_backend))
