# Sourced by the scripts that need programs from conda-forge.

# conda_folder NAME PLATFORM PACKAGE...: installs into build/tools/NAME once, and prints that path.
conda_folder() {
  local folder=$PWD/build/tools/$1 platform=$2
  shift 2
  if [ "$(cat "$folder/.packages" 2>/dev/null)" != "$*" ]; then
    command -v micromamba >/dev/null || { echo "This needs micromamba on the path." >&2 && return 1; }
    rm -rf "$folder"
    CONDA_OVERRIDE_GLIBC=2.28 CONDA_OVERRIDE_OSX=11.0 CONDA_OVERRIDE_WIN=10 micromamba create \
      --quiet --yes --no-pyc --prefix "$folder" --platform "$platform" \
      --override-channels --channel conda-forge "$@" >&2 || return
    echo "$*" >"$folder/.packages"
  fi
  echo "$folder"
}

# python_for PLATFORM: the oldest Python that we serve.
python_for() { conda_folder "python-$1" "$1" python=3.11; }

# GCC for both kinds of Linux, with the glibc of manylinux_2_28.
manylinux_gcc() {
  conda_folder gcc linux-64 gxx_impl_linux-{64,aarch64}=14.3 sysroot_linux-{64,aarch64}=2.28
}
