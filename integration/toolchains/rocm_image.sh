#!/usr/bin/env bash
# usage: eval "$(rocm_image.sh PREFIX)"
# Makes a Python with the versions of vLLM 0.36's ROCm image, for the tests (1 minute, 5 GB). They
# are from its docker/Dockerfile.rocm_base. torch and Triton are PyPI's builds, and not AMD's.
# Needs micromamba.
set -euo pipefail

python=3.14 torch=2.14.0 triton=3.8.0
prefix=$(realpath -m "$1")/$(cksum <"$0" | cut -d' ' -f1)

if [ ! -e "$prefix/ready" ]; then
  command -v micromamba >/dev/null || { echo "micromamba is needed for Python $python." >&2; exit 1; }
  echo "Installing Python $python, torch $torch and Triton $triton into $prefix." >&2
  rm -rf "$prefix"
  micromamba create -q -y -p "$prefix" -c conda-forge "python=$python" pip >&2
  install=("$prefix/bin/python" -m pip install -qq --no-compile --no-warn-conflicts)
  "${install[@]}" "torch==$torch" numpy msgspec prometheus-client >&2
  "${install[@]}" "triton==$triton" >&2 # whichever torch asks for
  touch "$prefix/ready"
fi
printf 'export EP_PLUGIN_TEST_IMAGE_PYTHON=%q\n' "$prefix/bin/python"
