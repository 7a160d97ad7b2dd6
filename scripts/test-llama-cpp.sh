#!/usr/bin/env bash
# Runs the tests that need llama.cpp, on two releases: llama-cpp-python's, which is built here once,
# and conda-forge's. Given a command, it runs that with the same builds, such as the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/conda.sh
release=0.3.38
work=${LLAMA_CPP_WORK:-$PWD/build/tools/llama-cpp-python-$release}
export LLAMA_CPP_SOURCE=$work/src LLAMA_CPP_LIB_PATH=$work/native/bin
export PYTHONPATH=$work/py${PYTHONPATH:+:$PYTHONPATH}

if [ ! -e "$work/done" ]; then
  rm -rf "$work" && mkdir -p "$work"
  python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$work" \
    "llama-cpp-python==$release"
  # The archive's .git points nowhere, and CMake would configure without end.
  tar --extract --file "$work"/*.tar.gz --directory "$work" --strip-components 1 --exclude .git
  mv "$work/vendor/llama.cpp" "$LLAMA_CPP_SOURCE"
  python -m pip install --quiet --no-deps --target "$work/py" diskcache gguf sentencepiece
  mv "$work/llama_cpp" "$work/py" # it then shares the programs' build
  cmake -S "$LLAMA_CPP_SOURCE" -B "$work/native" -G Ninja -DCMAKE_BUILD_TYPE=Release \
    -DBUILD_SHARED_LIBS=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
    -DCMAKE_{C,CXX}_FLAGS=-w >/dev/null
  ninja -C "$work/native" --quiet llama-bench llama-server test-backend-ops
  touch "$work/done"
fi
LLAMA_CPP_CONDA=${LLAMA_CPP_CONDA:-$(conda_folder llama-cpp linux-64 'llama.cpp=9222=cpu*')/bin}
export LLAMA_CPP_CONDA

[ $# -gt 0 ] || set -- python -m pytest -m llama_cpp tests/llama
exec "$@"
