#!/usr/bin/env bash
# Installs a wheel from dist/ in a fresh environment outside the checkout, and tests it there.
#   x86_64    on a newer Python than it was built for, with no compiler on the path
#   aarch64   on glibc 2.28, under emulation; needs Debian's qemu-user
#   windows   with the oldest NumPy, whose integers are 32 bits there; needs Debian's wine
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/conda.sh
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for_tests=(pytest hypothesis ml_dtypes)

install_for() {  # a foreign platform
  python -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all: \
    --python-version 3.11 --target "$work/libraries" "$@"
}

first_example() {
  cd "$work"
  printed=$("$@" <"$checkout/examples/identity.txt" | tr -d '\r')
  [ "$printed" = $'[1.0000 0.0000]\n[0.3302 0.6698]' ]
}

cp -r pyproject.toml tests examples "$work"
case ${1:-} in
x86_64)
  "$(conda_folder python-newest linux-64 python=3.14)/bin/python" -m venv "$work/venv"
  bare=(env PATH="$work/venv/bin")
  SECONDS=0
  "${bare[@]}" pip install --quiet --only-binary :all: dist/*x86_64.whl
  first_example "${bare[@]}" causal-attention
  echo "Installed, and answered the first example, in $SECONDS s."
  "${bare[@]}" causal-attention --info
  "${bare[@]}" pip install --quiet --only-binary :all: "${for_tests[@]}"
  "${bare[@]}" python -m pytest -q tests/kernel

  # Beside the checkout's PyTorch.
  python -m venv --without-pip beside
  python -m pip --python beside install --quiet --no-deps "$checkout"/dist/*x86_64.whl
  python -c 'import sysconfig; print(sysconfig.get_path("platlib"))' \
    >"$(echo beside/lib/*/site-packages)/libraries.pth"
  beside/bin/python -m pytest -q tests/library/test_openmp.py
  ;;
aarch64)
  home=$(python_for linux-aarch64)
  root=$(manylinux_gcc)/aarch64-conda-linux-gnu/sysroot
  arm=(--platform=manylinux{_2_28,2014}_aarch64)
  install_for "${arm[@]}" dist/*aarch64.whl "${for_tests[@]}" typing_extensions
  # A CPU build. pip would pick its dependencies for this machine, CUDA among them.
  install_for "${arm[@]}" --no-deps torch==2.9.1
  # Python takes this script for itself, so that the processes it starts are emulated too.
  printf '#!/bin/sh\nexec qemu-aarch64 -L "%s" -0 "$0" "%s" "$@"\n' \
    "$root" "$home/bin/python3.11" >"$work/python"
  chmod +x "$work/python"
  export QEMU_CPU=cortex-a72 PYTHONHOME=$home PYTHONPATH=$work/libraries TEST_EFFORT=0.2
  first_example "$work/python" -m causal_attention
  ./python -m pytest -q tests/kernel
  # With the dot products and BF16, which that CPU lacks.
  QEMU_CPU=max,sve=off ./python -m pytest -q tests/kernel/test_kernel_{products,precision}.py
  ./python -m pytest -q tests/library/test_openmp.py -k shares_pytorchs_threads
  ;;
windows)
  home=$(python_for win-64)
  # Newer builds of safetensors need a system library that Wine 8 lacks.
  install_for --platform win_amd64 dist/*win_amd64.whl "${for_tests[@]}" colorama \
    'numpy==1.26.*' safetensors==0.4.3 matplotlib
  export WINEPREFIX=$work/wine WINEDEBUG=-all WINEPATH="Z:$home/Library/bin" TEST_EFFORT=0.3
  export WINEDLLOVERRIDES="mscoree,mshtml=" PYTHONPATH=Z:$work/libraries
  trap 'wineserver --kill || true; rm -rf "$work"' EXIT
  # Under Wine, Python starts only if each standard stream is a pipe.
  windows_python() { cat | { wine "$home/python.exe" "$@" 2>&1 >&3 | cat >&2; } 3>&1 | cat; }
  first_example windows_python -m causal_attention
  windows_python -m causal_attention --info </dev/null
  # Processes are slow to start here, and the tests of --test start hundreds. A few stand in.
  windows_python -m pytest -q tests/{kernel,cli,learn} tests/library/test_{caches,interface,masks}.py \
    --ignore=tests/cli/test_command_docs.py -k 'not test_command_test or no_fork or endless_loop' </dev/null
  ;;
*)
  echo "usage: $0 x86_64|aarch64|windows" >&2
  exit 2
  ;;
esac
