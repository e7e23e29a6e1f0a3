"""Stand-ins for GPUs, which llama.cpp really offloads to and which really run out of memory. See rpc_gpus.cpp."""

import hashlib
import importlib.util
import os
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
from filelock import FileLock

from tests.support.peers import PEERS, llama_source

_SOURCE = Path(__file__).with_name("rpc_gpus.cpp")


@cache
def _library():
    ggml = llama_source() / "ggml"
    libraries = os.environ.get("LLAMA_CPP_LIB_PATH") or Path(importlib.util.find_spec("llama_cpp").origin).with_name(
        "lib"
    )
    # It finds ggml among the libraries that its process has loaded, so one build serves every environment.
    built = PEERS / f"rpc-gpus-{hashlib.sha256(_SOURCE.read_bytes() + bytes(ggml)).hexdigest()[:12]}.so"
    with FileLock(PEERS / "rpc-gpus.lock"):
        if not built.exists():
            sources = [
                _SOURCE,
                *(ggml / "src/ggml-rpc" / name for name in ("ggml-rpc.cpp", "log.cpp", "transport.cpp")),
            ]
            options = [
                "-std=c++17",
                "-O1",
                "-shared",
                "-fPIC",
                "-pthread",
                f"-I{ggml / 'include'}",
                f"-I{ggml / 'src'}",
            ]
            links = [f"-L{libraries}", "-lggml", "-lggml-base", "-o", built.with_suffix(".part")]
            subprocess.run(["c++", *options, *sources, *links], check=True)
            built.with_suffix(".part").rename(built)
    return built


class Gpus:
    def __init__(self, folder, *sizes_mib, backend="RPC"):
        self._folder = folder
        self.env = {
            "GGML_BACKEND_PATH": str(_library()),
            "RPC_GPUS_MIB": ",".join(map(str, sizes_mib)),
            "RPC_GPUS_FOLDER": str(folder),
            "RPC_GPUS_BACKEND": backend,
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(sizes_mib)))) if backend == "CUDA" else "",
        }

    def held(self, gpu):
        """Bytes by the pid of each live process that holds any."""
        held = {}
        for note in (self._folder / str(gpu)).glob("*"):
            with suppress(ValueError):  # it is being written
                held[int(note.name)] = int(note.read_text())
        return {pid: size for pid, size in held.items() if size and psutil.pid_exists(pid)}
