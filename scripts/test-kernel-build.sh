#!/usr/bin/env bash
# Builds the kernel in a form that is never installed, and runs tests/kernel against it.
#   sanitize   AddressSanitizer and UBSan
#   clang      every instruction set, with clang; needs Debian's clang and libomp-dev
#   lanes16    AVX-512's vector width and register tile, in portable code
#   neon       for 64-bit Arm, under emulation; needs Debian's g++-aarch64-linux-gnu and qemu-user
set -euo pipefail
cd "$(dirname "$0")/.."
variant=$1
work=$PWD/build/$variant
libraries=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
run=(python)
options=(-DPython_EXECUTABLE="$(command -v python)")

# Unpacks Debian's Python for Arm into $1, and leaves the system's own packages alone.
fetch_arm_python() {
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64
    -o Dir::State="$work/apt" -o Dir::State::status="$work/apt/status" -o Dir::Cache="$work/apt"
    -o APT::Sandbox::User="$(id -un)")
  mkdir -p "$work"/apt/{lists,archives}/partial
  touch "$work/apt/status"
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends \
    python3 libpython3-dev libgomp1 libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$1"; done
}

case $variant in
sanitize)
  options+=(-DCAUSAL_ATTENTION_SANITIZE=ON)
  # Python itself is not instrumented, and frees little at exit.
  run=(env ASAN_OPTIONS=detect_leaks=0
    LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" python)
  ;;
clang)
  options+=(-DCMAKE_CXX_COMPILER=clang++)
  ;;
lanes16)
  options+=(-DCAUSAL_ATTENTION_LANES16=ON)
  ;;
neon)
  root=$work/root
  [ -e "$root/usr/bin/python3" ] || fetch_arm_python "$root"
  printf '#!/bin/sh\nexec qemu-aarch64 -cpu cortex-a72 -L "%s" "%s/usr/bin/python3" "$@"\n' \
    "$root" "$root" >"$work/python"
  chmod +x "$work/python"
  run=(env TEST_EFFORT=0.2 "$work/python")
  version=$("${run[@]}" -c 'import sysconfig; print(sysconfig.get_python_version())')
  libraries=$work/libraries
  [ -d "$libraries" ] || python -m pip install --quiet --target "$libraries" --only-binary :all: \
    --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    numpy ml_dtypes pytest hypothesis
  options=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include"
    -DPython_EXECUTABLE="$work/python" -DPython_INCLUDE_DIR="$root/usr/include/python$version")
  ;;
*)
  echo "usage: $0 sanitize|clang|lanes16|neon" >&2
  exit 2
  ;;
esac

cmake -S . -B "$work/cmake" -G Ninja -DCMAKE_BUILD_TYPE=Release \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" "${options[@]}"
cmake --build "$work/cmake"
rm -rf "$work/package" && mkdir "$work/package" && cp -r src/causal_attention "$work/package"
rm -f "$work"/package/causal_attention/*.so  # a kernel built in place would pass for up to date
cmake --install "$work/cmake" --prefix "$work/package"

# -S keeps the editable install, and with it the ordinary kernel, out of the way.
PYTHONPATH=$work/package:$libraries "${run[@]}" -S -m pytest tests/kernel --capture=sys
