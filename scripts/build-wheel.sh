#!/usr/bin/env bash
# Builds one wheel into dist/, on x86-64 Linux. It goes through the sdist, as pip would.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/conda.sh
target=${1:-}
work=$PWD/build/wheel-$target
zig=$(python -c 'import ziglang; print(ziglang.__path__[0])')/zig
rm -rf "$work" && mkdir -p "$work"

case $target in
x86_64 | aarch64)
  tag=manylinux_2_28_$target
  python=$(python_for "linux-${target/x86_64/64}")
  gcc=$(manylinux_gcc)
  # Old systems lack this libstdc++. The unwinder stays shared: glibc ends threads with it.
  defines=(CMAKE_SYSTEM_NAME=Linux CMAKE_CXX_COMPILER="$gcc/bin/$target-conda-linux-gnu-g++"
    CMAKE_{MODULE,SHARED}_LINKER_FLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL,--gc-sections,--strip-debug"
    Python_INCLUDE_DIR="$python/include/python3.11")
  ;;
windows)
  tag=win_amd64
  python=$(python_for win-64)
  defines=(CMAKE_SYSTEM_NAME=Windows CMAKE_CXX_COMPILER="$zig;c++;-g0;--target=x86_64-windows-gnu"
    Python_INCLUDE_DIR="$python/include" Python_SABI_LIBRARY="$python/libs/python3.lib")
  ;;
macos)
  tag=macosx_11_0_arm64
  python=$(python_for osx-arm64)
  # Zig's linker makes no bundles. Python loads a plain shared library as well.
  echo 'set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)' >"$work/no-bundles.cmake"
  defines=(CMAKE_SYSTEM_NAME=Darwin CMAKE_CXX_COMPILER="$zig;c++;-g0;--target=aarch64-macos.11.0"
    CMAKE_PROJECT_INCLUDE="$work/no-bundles.cmake"
    Python_INCLUDE_DIR="$python/include/python3.11")
  ;;
*)
  echo "usage: $0 x86_64|aarch64|windows|macos" >&2
  exit 2
  ;;
esac

rm -f dist/*"$tag".whl
_PYTHON_HOST_PLATFORM=$tag CMAKE_GENERATOR=Ninja python -m build --no-isolation --outdir "$work" \
  -Cinstall.strip=false "${defines[@]/#/-Ccmake.args=-D}"
wheel unpack --dest "$work/unpacked" "$work"/*.whl
ls "$work"/unpacked/*/causal_attention/libcausal_attention_xla.*  # CMake only warns without it
if [[ $tag == manylinux* ]]; then
  patchelf --set-rpath '$ORIGIN' "$work"/unpacked/*/causal_attention/*.so  # GCC adds its own folder
fi
mkdir -p dist && wheel pack --dest-dir dist "$work"/unpacked/*

wheel=$(echo dist/*"$tag".whl)
if [[ $tag == manylinux* ]]; then
  auditwheel show "$wheel" | tr '\n' ' ' | grep -E 'consistent with [a-z ]+: +"manylinux_2_(17|2[0-8])_'
fi
abi3audit --strict "$wheel"
[ "$(stat --format %s "$wheel")" -lt 10000000 ] || { echo "$wheel is over 10 MB" >&2 && exit 1; }
