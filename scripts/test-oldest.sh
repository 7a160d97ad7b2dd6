#!/usr/bin/env bash
# Runs the quick suite beside the oldest versions that docs/versions.md promises. Compiles nothing.
#   test-oldest.sh WHEEL [PYTEST ARGUMENTS]
set -euo pipefail
wheel=$(realpath "$1")
cd "$(dirname "$0")/.."
prefix=$PWD/build/oldest
pip=("$prefix/bin/python" -m pip --quiet --disable-pip-version-check)
export PIP_ROOT_USER_ACTION=ignore

# PyPI's PyTorch would bring gigabytes of CUDA.
[ -x "$prefix/bin/python" ] || micromamba create --quiet --yes --prefix "$prefix" \
  --override-channels -c conda-forge python=3.11 pip "pytorch=2.6.*=cpu_generic*" numpy=1.26
# transformers 4.57.0 was withdrawn, and 4.57.1 needs safetensors 0.4.3.
"${pip[@]}" install --only-binary :all: "numpy==1.26.*" transformers==4.57.1 jax==0.5.0 \
  jaxlib==0.5.0 rich==13.0.0 safetensors==0.4.3 ml_dtypes==0.5.0 matplotlib==3.8.0 \
  flax==0.10.2 onnx==1.17.0 onnxruntime==1.20.1 onnxscript==0.2.2 "protobuf<6" \
  hypothesis markdown-it-py pytest

"${pip[@]}" install --no-deps --force-reinstall "$wheel"

PATH=$prefix/bin:$PATH "$prefix/bin/python" -m pytest -q "${@:2}"
