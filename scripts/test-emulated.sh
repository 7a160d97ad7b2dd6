#!/usr/bin/env bash
# One library holds every instruction set. On older CPUs, emulated by Debian's qemu-user, it must
# pick the right one, and run no instruction of another.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/conda.sh

# NumPy on the reference BLAS: the environment can tie OpenBLAS to code that these CPUs cannot run.
version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')
home=$(conda_folder "numpy-netlib-$version" linux-64 "python=$version" numpy 'libblas=*=*netlib')
export PYTHONPATH=$home/lib/python$version/site-packages

for pair in Nehalem:baseline Haswell:avx2; do
  emulated=(qemu-x86_64 -cpu "${pair%:*}" "$(command -v python)")
  "${emulated[@]}" -m causal_attention --version 2>/dev/null | grep "(${pair#*:},"
  TEST_EFFORT=0.2 "${emulated[@]}" -m pytest -q -k "${pair#*:}" \
    tests/kernel/test_{c_library,kernel_products}.py
done
