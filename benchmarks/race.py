"""Race lastword against llama-server: the same model, requests and kernels, one server at a time."""

import random
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from app.hub import pull
from benchmarks.client import Client
from benchmarks.rows import ROWS, WORDS
from tests.support.harness import LASTWORD, Refused, free_port, serving
from tests.support.peers import llama_server, real_template
from tests.support.puppet import Family, write_puppet
from tests.support.random_models import Shape, write_random_model
from workers.settings import DEFAULT_MODEL

OURS = "lastword"
DRAFTS = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "4", "--spec-ngram-simple-size-m", "12"]
PRESETS = {  # on two cores one slot beats several overall, because every prompt then meets the same cache
    "tuned": ["-np", "1", *DRAFTS],
    "parallel": ["-np", "4", "-c", "32768", *DRAFTS],
    "default": [],
}
_POOLING_PRESETS = {"tuned": ["-np", "1"], "parallel": ["-np", "16", "-c", "8192"], "default": []}
_LARGE = Shape(
    width=896, layers=16, heads=14, kv_heads=2, hidden=4864, vocabulary=150_000, context=4096, quantized=True
)


@dataclass
class Stage:
    """All that one row needs."""

    row: Callable
    model: Path
    presets: dict
    our_flags: list = field(default_factory=list)
    peer_flags: list = field(default_factory=list)
    warm_up: tuple = ("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
    env: dict | None = None
    meter: Callable | None = None  # the seconds that the device has been busy, and the time


def cpu_stage(row, folder, seed):
    path, run = folder / f"{row}.gguf", ROWS[row]
    if row in ("embed", "index"):
        model, warm_up = pull("sentence-transformers/all-MiniLM-L6-v2"), ("/v1/embeddings", {"input": "a"})
        return Stage(run, model, _POOLING_PRESETS, [], ["--embeddings"], warm_up)
    if row == "rerank":
        model, warm_up = pull("cross-encoder/ms-marco-MiniLM-L6-v2"), ("/v1/rerank", {"query": "a", "documents": ["b"]})
        return Stage(run, model, _POOLING_PRESETS, [], ["--reranking"], warm_up)
    if row == "overhead":
        words = random.Random(seed).sample(sorted({word for word in WORDS if word.isascii() and word.isalpha()}), 40)
        family = Family("{% for m in messages %}{{ m.content }}{% endfor %}", ["<|im_end|>"])
        write_puppet(path, family, [], babble=[f" {word}" for word in words])
        return Stage(run, path, PRESETS)
    if row == "large":
        return Stage(run, path if path.exists() else write_random_model(path, "llama", _LARGE), PRESETS)
    stage = Stage(run, pull(DEFAULT_MODEL), PRESETS)
    if row == "choices":  # llama-server refuses an n above its number of slots
        stage.peer_flags = ["-np", "8", "--kv-unified"]
    if row == "tools":  # llama-server offers no tools under SmolLM2's own template
        (template := folder / "tools.jinja").write_text(real_template("Qwen-Qwen2.5-7B-Instruct"))
        stage.our_flags, stage.peer_flags = ["--chat-template", template], ["--chat-template-file", template]
    return stage


def _run(name, stage, rng):
    port = free_port()
    if name == OURS:
        command = [LASTWORD, "serve", stage.model, *stage.our_flags]
    else:
        command = [llama_server(), "-m", stage.model, "--port", port, *stage.presets[name], *stage.peer_flags]
    with serving(command=list(map(str, command)), port=port, probe="/health", env=stage.env) as server:
        server.post(*stage.warm_up).json()
        client = Client(server)
        before, began = server.workers()[0] if name == OURS else {}, stage.meter and stage.meter()
        try:
            result = {"score": stage.row(client, rng)}
        except Refused as refusal:
            if name == OURS:
                raise
            return {"score": 0, "refused": refusal.error["message"]}
        if began:
            busy, seconds = (after - earlier for after, earlier in zip(stage.meter(), began, strict=True))
            assert busy > 0, "the server did not run on the simulated GPU"
            result["busy"] = busy / seconds
        if waits := [reply.arrivals[0] for reply in client.replies if reply.arrivals]:
            result["first_token_seconds"] = statistics.median(waits)
        if name == OURS:
            after = server.workers()[0]
            result |= {key: after[key] - before[key] for key in ("steps", "decoded_tokens", "decode_seconds")}
        return result


def race(make_stage, rows, peers, rounds, seed):
    """Each round draws new text and reverses the order. Returns results[row][server], with an entry for each round."""
    names = [OURS, *peers]
    results = {row: {name: [] for name in names} for row in rows}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(rounds):
            for row in rows:
                stage = make_stage(row, Path(folder), seed)
                for name in names[:: -1 if turn % 2 else 1]:
                    results[row][name].append(_run(name, stage, random.Random(f"{seed} {turn} {row}")))
                print(row, *(f"{name} {results[row][name][-1]['score']:.2f}" for name in names), sep="  ", flush=True)
    return results
