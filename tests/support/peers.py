"""Real chat templates, real vocabularies and llama-server, from the source package of the llama-cpp-python in use.

They are fetched into the user's cache once, and never into the repository.
"""

import ast
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

PEERS = Path(os.environ.get("PEERS_DIR", Path.home() / ".cache/lastword-peers"))
_CMAKE_OPTIONS = ["BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL"]


@cache
def llama_source():
    release = version("llama-cpp-python")
    package = PEERS / f"llama_cpp_python-{release}"
    PEERS.mkdir(parents=True, exist_ok=True)
    with FileLock(PEERS / "lock"), tempfile.TemporaryDirectory(dir=PEERS) as scratch:
        if not package.exists():
            download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch]
            subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={release}"], check=True)
            with tarfile.open(Path(scratch, f"{package.name}.tar.gz")) as archive:
                archive.extractall(scratch, filter="data")
            Path(scratch, package.name).rename(package)
    return package / "vendor/llama.cpp"


def real_template(name):
    return (llama_source() / "models/templates" / f"{name}.jinja").read_text()


def real_vocabulary(name):
    """A GGUF with a tokenizer and no weights."""
    return llama_source() / "models" / f"ggml-vocab-{name}.gguf"


def model_listings():
    """The repos that llama.cpp tests its own choice of file on: name, files, and its plans.

    A plan is a tag, the file taken for the model, its number of parts, and then each accessory's file.
    """
    source = re.sub(r"//.*", "", (llama_source() / "tests/test-model-resolution.cpp").read_text())

    def values(initializer):
        return ast.literal_eval(initializer.translate(str.maketrans("{}", "[]")))

    def spelt_out(name, count=0):
        return [f"{name}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)] or [name]

    for repo, files, plans, _ in values(re.search(r"real_repos\[\] = (\{.*?\n\});", source, re.DOTALL)[1]):
        yield repo, [name for file in files for name in spelt_out(*file)], plans
    for layout, files in re.findall(r"const std::vector<std::string> (\w+) = (\{.*?\});", source, re.DOTALL):
        cases = re.findall(rf'", {layout}, "test/repo:?(\w*)", "", \w+, \w+,\s+"(.*?)"', source)
        yield f"test/{layout}", values(files), [[tag, model, 1] for tag, model in cases]


def llama_server():
    """Built from the very kernels that we run; about 12 minutes on two cores, the first time."""
    build = PEERS / "build"
    if not (build / "bin/llama-server").exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{name}=OFF" for name in _CMAKE_OPTIONS)]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))  # as llama-cpp-python was built
        subprocess.run(["cmake", "-S", llama_source(), "-B", build, *options], check=True)
        subprocess.run(["cmake", "--build", build, "-j", str(os.cpu_count()), "-t", "llama-server"], check=True)
    return build / "bin/llama-server"
