"""A Hugging Face Hub on loopback, and tiny Llama checkpoints."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np


class Hub(ThreadingHTTPServer):
    """Serves `repos[id][revision][file name]` to the real client, and notes every path asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.requests = {}, set(), []

    def stop(self):
        self.shutdown()
        self.server_close()

    def answer(self, path):
        listing = path.startswith("/api/models/")
        owner, name, _, revision, *file = path.removeprefix("/api/models").split("/")[1:]
        repo = f"{owner}/{name}"
        if repo not in self.repos:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commits = {commit_of(files): files for files in self.repos[repo].values()}
        if (files := (self.repos[repo] | commits).get(revision)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if listing:
            info = {"id": repo, "sha": commit_of(files), "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(info).encode()
        if repo in self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if (body := files.get("/".join(file))) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"X-Repo-Commit": commit_of(files), "ETag": hashlib.sha256(body).hexdigest()}, body


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        known = "/revision/" in path or "/resolve/" in path
        status, headers, body = self.server.answer(path) if known else (404, {}, b"")
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    hub = Hub()
    threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}).start()
    try:
        yield hub
    finally:
        hub.stop()


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
TOKENIZER = {
    "added_tokens": [{"id": 3, "content": "<end>", "special": True}, {"id": 4, "content": "<think>", "special": False}],
    "pre_tokenizer": BYTE_LEVEL,
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
}
CONFIG = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "eos_token_id": 3,
}


def llama_weights():
    layer = {
        "input_layernorm": (32,),
        "post_attention_layernorm": (32,),
        **{f"self_attn.{name}_proj": (rows, 32) for name, rows in {"q": 32, "k": 16, "v": 16, "o": 32}.items()},
        **{f"mlp.{name}_proj": shape for name, shape in {"gate": (48, 32), "up": (48, 32), "down": (32, 48)}.items()},
    }
    shapes = {"model.embed_tokens": (300, 32), "lm_head": (300, 32), "model.norm": (32,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)  # sixteenths are exact in every float type
    return {f"{name}.weight": np.float32(random.integers(-16, 17, shape) / 16) for name, shape in shapes.items()}


def safetensors(weights, dtype="F32"):
    header, data = {}, b""
    for name, weight in weights.items():
        stored = {"F16": np.float16(weight), "BF16": np.uint16(weight.view(np.uint32) >> 16)}.get(dtype, weight)
        header[name] = {"dtype": dtype, "shape": weight.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def llama_files(tokenizer=TOKENIZER, **config):
    return {
        "config.json": json.dumps(CONFIG | config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": safetensors(llama_weights()),
    }


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
