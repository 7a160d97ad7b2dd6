#!/usr/bin/env bash
# Runs the quick suite beside the oldest versions that docs/versions.md promises. Compiles nothing.
#   test-oldest.sh [WHEEL [PYTEST ARGUMENTS]]
# WHEEL is for Python 3.11. Without it, or if it is "", the sources run on the kernel of `make run`.
set -euo pipefail
wheel=${1:+$(realpath "$1")}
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

if [ -z "$wheel" ]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cp -r src/causal_attention "$work"
  shopt -s nullglob
  for module in .venv/lib/python3.11/site-packages/causal_attention/*.so; do
    cp "$module" "$work/causal_attention"
  done
  if ! compgen -G "$work/causal_attention/_kernel_*.so" >/dev/null; then
    echo "$0: no kernel for Python 3.11; run make run, or pass a wheel" >&2
    exit 2
  fi
  wheel=$("$prefix/bin/python" - "$work" <<'END'
import pathlib, shutil, sys, tomllib

project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
work, name = pathlib.Path(sys.argv[1]), f"causal_attention-{project['version']}"
(about := work / f"{name}.dist-info").mkdir()
for file, text in {
    "METADATA": f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}",
    "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false",
    "RECORD": "",
    "entry_points.txt": "\n".join(["[console_scripts]", *map(" = ".join, project["scripts"].items())]),
}.items():
    (about / file).write_text(text)
archive = pathlib.Path(shutil.make_archive("build/oldest/package", "zip", work))
print(archive.rename(archive.with_name(f"{name}-cp311-none-any.whl")))
END
  )
fi
"${pip[@]}" install --no-deps --force-reinstall "$wheel"

PATH=$prefix/bin:$PATH "$prefix/bin/python" -m pytest -q "${@:2}"
