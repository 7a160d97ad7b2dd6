#!/usr/bin/env bash
# Builds the kernel in a form that is never installed, and runs tests/kernel against it.
#   sanitize   AddressSanitizer and UBSan, on this CPU's instruction set
#   clang      every instruction set, with clang; needs Debian's clang
#   lanes16    AVX-512's vector width and register tile, in portable code
set -euo pipefail
cd "$(dirname "$0")/.."
variant=$1
work=$PWD/build/$variant
libraries=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
run=(env)
tests=(tests/kernel)
options=(-DCAUSAL_ATTENTION_PYTHON=ON -DPython_INCLUDE_DIR="$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')")

case $variant in
sanitize)
  options+=(-DCAUSAL_ATTENTION_SANITIZE=ON -DCAUSAL_ATTENTION_NATIVE=ON)
  # Python itself is not instrumented, and frees little at exit.
  run=(env ASAN_OPTIONS=detect_leaks=0
    LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)")
  tests+=(tests/dropin/test_dropin_flex_functions.py) # the interpreter's
  ;;
clang)
  options+=(-DCMAKE_CXX_COMPILER=clang++)
  ;;
lanes16)
  options+=(-DCAUSAL_ATTENTION_LANES16=ON)
  ;;
*)
  echo "usage: $0 sanitize|clang|lanes16" >&2
  exit 2
  ;;
esac

cmake -S . -B "$work/cmake" -G Ninja -DCMAKE_BUILD_TYPE=Release "${options[@]}"
cmake --build "$work/cmake"
rm -rf "$work/package" && mkdir "$work/package" && cp -r src/causal_attention "$work/package"
rm -f "$work"/package/causal_attention/*.so  # a kernel built in place would pass for up to date
cmake --install "$work/cmake" --prefix "$work/package"

# An empty environment keeps the editable install, and with it the ordinary kernel, out of the way.
python -m venv --without-pip "$work/venv"
PYTHONPATH=$work/package:$libraries "${run[@]}" "$work/venv/bin/python" -m pytest "${tests[@]}" --capture=sys
