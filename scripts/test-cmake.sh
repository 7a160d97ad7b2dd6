#!/usr/bin/env bash
# Builds and installs the C library as docs/c-library.md says, and a program that finds it.
set -euo pipefail
cd "$(dirname "$0")/.."
rm -rf build/prefix build/example

cmake -S . -B build/library -DCMAKE_BUILD_TYPE=Release
cmake --build build/library --parallel 2
cmake --install build/library --prefix build/prefix
if grep -i '^_*python' build/library/CMakeCache.txt; then exit 1; fi

cmake -S examples -B build/example -DCMAKE_PREFIX_PATH="$PWD/build/prefix"
cmake --build build/example
[ "$(build/example/attention)" = $'[1.0000 0.0000]\n[0.3302 0.6698]' ]
