"""The race at a GPU's size: on a simulated GPU, or on a real one with a generated model."""

import struct
import subprocess
import time
from pathlib import Path

from app.hub import pull
from benchmarks.gpu_rows import ROWS
from benchmarks.race import DRAFTS, Stage
from tests.support.peers import llama_source
from tests.support.wide_model import write_wide_model
from workers.settings import DEFAULT_MODEL

_CACHE_TOKENS = 131_072
_TUNED = ["-c", _CACHE_TOKENS, "-ub", 2048, "--threads-http", 80]
PRESETS = {
    "shared": [*_TUNED, "-np", 64, "--kv-unified", "--kv-unified-per-slot", 8192],
    "split": [*_TUNED, "-np", 24, *DRAFTS],  # a cache for each slot, as many as hold the longest prompt here
}
# The busy rows need only a real vocabulary. Drafts need real language, at a pace that two cores can keep.
_BUSY_PACE, _SOLO_PACE = 0.22, 5.0


def real_stage(row, folder, seed, width, layers):
    path = folder / "wide.gguf"
    model = path if path.exists() else write_wide_model(path, seed, width, layers)
    return Stage(ROWS[row], model, PRESETS, ["--cache-tokens", _CACHE_TOKENS])


def simulated_stage(row, folder, seed):
    library, meter = folder / "simulated_gpu.so", folder / "meter"
    if not library.exists():
        source, include = Path(__file__).with_name("simulated_gpu.c"), llama_source() / "ggml/include"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-I", include, source, "-o", library, "-lm"], check=True)
        meter.write_bytes(bytes(16))
    stage = real_stage(row, folder, seed, width=32, layers=1)
    stage.model = pull(DEFAULT_MODEL) if row == "solo" else stage.model
    pace = _SOLO_PACE if row == "solo" else _BUSY_PACE
    stage.env = {"LD_PRELOAD": str(library), "GPU_METER": str(meter), "GPU_PACE": str(pace)}
    stage.meter = lambda: (struct.unpack("dd", meter.read_bytes())[0], time.perf_counter())
    return stage
