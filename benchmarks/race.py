"""Race lastword against llama-server: the same model, requests and kernels, one server at a time."""

import random
import statistics
import tempfile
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
_DRAFTS = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "4", "--spec-ngram-simple-size-m", "12"]
PRESETS = {  # on two cores one slot beats several overall, because every prompt then meets the same cache
    "tuned": ["-np", "1", *_DRAFTS],
    "parallel": ["-np", "4", "-c", "32768", *_DRAFTS],
    "default": [],
}
_POOLING_PRESETS = {"tuned": ["-np", "1"], "parallel": ["-np", "16", "-c", "8192"], "default": []}
_LARGE = Shape(
    width=896, layers=16, heads=14, kv_heads=2, hidden=4864, vocabulary=150_000, context=4096, quantized=True
)


def _stage(row, folder, seed):
    """A row's model, our flags, llama-server's flags, and a request that warms the server up."""
    hello = ("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
    path = folder / f"{row}.gguf"
    if row in ("embed", "index"):
        return pull("sentence-transformers/all-MiniLM-L6-v2"), [], ["--embeddings"], ("/v1/embeddings", {"input": "a"})
    if row == "rerank":
        warm_up = ("/v1/rerank", {"query": "a", "documents": ["b"]})
        return pull("cross-encoder/ms-marco-MiniLM-L6-v2"), [], ["--reranking"], warm_up
    if row == "overhead":
        words = random.Random(seed).sample(sorted({word for word in WORDS if word.isascii() and word.isalpha()}), 40)
        family = Family("{% for m in messages %}{{ m.content }}{% endfor %}", ["<|im_end|>"])
        write_puppet(path, family, [], babble=[f" {word}" for word in words])
        return path, [], [], hello
    if row == "large":
        return path if path.exists() else write_random_model(path, "llama", _LARGE), [], [], hello
    if row == "choices":  # llama-server refuses an n above its number of slots
        return pull(DEFAULT_MODEL), [], ["-np", "8", "--kv-unified"], hello
    if row == "tools":  # llama-server offers no tools under SmolLM2's own template
        (template := folder / "tools.jinja").write_text(real_template("Qwen-Qwen2.5-7B-Instruct"))
        return pull(DEFAULT_MODEL), ["--chat-template", template], ["--chat-template-file", template], hello
    return pull(DEFAULT_MODEL), [], [], hello


def _run(row, name, stage, rng):
    model, our_flags, peer_flags, warm_up = stage
    port = free_port()
    if name == OURS:
        command = [LASTWORD, "serve", model, *our_flags]
    else:
        preset = (PRESETS if warm_up[0] == "/v1/completions" else _POOLING_PRESETS)[name]
        command = [llama_server(), "-m", model, "--port", port, *preset, *peer_flags]
    with serving(command=list(map(str, command)), port=port, probe="/health") as server:
        server.post(*warm_up).json()
        client = Client(server)
        before = server.workers()[0] if name == OURS else {}
        try:
            result = {"score": ROWS[row](client, rng)}
        except Refused as refusal:
            if name == OURS:
                raise
            return {"score": 0, "refused": refusal.error["message"]}
        if waits := [reply.arrivals[0] for reply in client.replies if reply.arrivals]:
            result["first_token_seconds"] = statistics.median(waits)
        if name == OURS:
            after = server.workers()[0]
            result |= {key: after[key] - before[key] for key in ("steps", "decoded_tokens", "decode_seconds")}
        return result


def race(rows, peers, rounds, seed):
    """Each round draws new text and reverses the order. Returns results[row][server], with an entry for each round."""
    names = [OURS, *peers]
    results = {row: {name: [] for name in names} for row in rows}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(rounds):
            for row in rows:
                stage = _stage(row, Path(folder), seed)
                for name in names[:: -1 if turn % 2 else 1]:
                    results[row][name].append(_run(row, name, stage, random.Random(f"{seed} {turn} {row}")))
                print(row, *(f"{name} {results[row][name][-1]['score']:.2f}" for name in names), sep="  ", flush=True)
    return results
