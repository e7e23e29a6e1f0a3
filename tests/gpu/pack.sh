#!/usr/bin/env bash
# pack.sh KIT: gather all that run.sh needs, on a machine with a network and the GPU machine's Python.
set -euo pipefail
kit=$1
python=${PYTHON:-python3}
rm -rf "$kit/wheels" "$kit/source"
mkdir -p "$kit/source"

requirements=$("$python" - <<'END'
import configparser

(config := configparser.ConfigParser()).read("setup.cfg")
print(config["options"]["install_requires"], config["options.extras_require"]["test"], sep="\n")
END
)
"$python" -m pip download -q --no-deps --no-binary llama-cpp-python -d "$kit/source" "$(grep llama-cpp <<<"$requirements")"
# The last line is what llama-cpp-python and its build need.
"$python" -m pip wheel -q -w "$kit/wheels" -r <(grep -v llama-cpp <<<"$requirements") \
  diskcache typing-extensions setuptools scikit-build-core

# Without its documents and all but one of its vocabularies, the source is a fifth of the size.
tar -xzf "$kit"/source/*.tar.gz -C "$kit/source"
find "$kit/source" \( -name docs -o -name media -o -name .git \) -prune -exec rm -rf {} +
find "$kit/source" -name 'ggml-vocab-*' ! -name ggml-vocab-qwen2.gguf -delete
(cd "$kit/source" && tar -c llama_cpp_python-*/) | xz -T0 -3 >"$kit/source.tar.xz"
rm -r "$kit/source"
du -sh "$kit"
