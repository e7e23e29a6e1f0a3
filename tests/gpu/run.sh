#!/usr/bin/env bash
# run.sh KIT: build llama.cpp for this machine's GPU from what pack.sh gathered, and check the server on it.
# It needs no network, only Python, CMake, a C++ compiler and the GPU's toolkit.
set -euo pipefail
kit=$(realpath "$1")
work=$(realpath -m "${GPU_WORK:-build/gpu}")
export PEERS_DIR=$work LLAMA_CPP_LIB_PATH=$work/build/bin XDG_CACHE_HOME=$work/cache

if [[ ! -f $work/built ]]; then
  mkdir -p "$work"
  tar -xf "$kit/source.tar.xz" -C "$work"
  source=$(echo "$work"/llama_cpp_python-*)
  "${PYTHON:-python3}" -m venv "$work/venv"
  # Only the bindings: their libraries come from llama-server's build, so that the kernels are compiled once.
  CMAKE_ARGS=-DLLAMA_BUILD=OFF "$work/venv/bin/pip" install -q --no-index --find-links "$kit/wheels" "$source" -e '.[test]'
  CMAKE_ARGS=${GPU_CMAKE_ARGS--DGGML_CUDA=on} "$work/venv/bin/python" -c \
    'from tests.support.peers import llama_server; llama_server()'
  touch "$work/built"
fi

checks() {
  "$1/bin/pytest" -q -rP tests/gpu
  "$1/bin/pytest" -q tests/server/test_{endings,first_reports,reasoning_budgets}.py
  "$1/bin/python" -m benchmarks gpu --rows "${GPU_ROWS:-crowd,agents}" --rounds 1 --width "${GPU_WIDTH:-2048}" --layers "${GPU_LAYERS:-16}"
}
export -f checks
time timeout 600 bash -e -c 'checks "$0"' "$work/venv"
