#!/usr/bin/env bash
# usage: install.sh VERSION [COMMAND...]
# Installs that release of vLLM for the CPU into the active virtual environment (3 minutes, 2 GB).
# It is the official wheel, and its models run once compile.sh has added a few CPU ops. COMMAND runs
# beside the installation, as soon as torch and the ops' sources are there.
# Upstream does not support this build: it is for the demo and the tests.
set -euo pipefail

vllm=$1 torch=2.13.0
shift
here=$(dirname "$(realpath "$0")")
source=$VIRTUAL_ENV/vllm-source

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
install() { python -m pip install -qq --no-compile --no-warn-conflicts "$@"; }

fetch_source() {
  VLLM_VERSION_OVERRIDE=$vllm VLLM_TARGET_DEVICE=empty python -m pip download -qq -d "$work" \
    --no-deps --no-binary vllm --no-build-isolation "vllm==$vllm"
  mkdir -p "$source"
  tar xzf "$work"/vllm-*.tar.gz -C "$source" --strip-components=1 --wildcards \
    --no-wildcards-match-slash '*/csrc' '*/requirements/common.txt'
}

install_dependencies() {
  install "torch==$torch" numba==0.65.0 -r "$source/requirements/common.txt"
  cp -r "$here/platform" "$work"
  install --no-deps --no-build-isolation "$work/platform"
}

echo "Fetching torch $torch and vLLM $vllm."
install "torch==$torch" numpy jinja2 'setuptools>=77,<81' setuptools-scm setuptools-rust wheel
# The halves of a pipeline run side by side, and unlike background jobs they stop on Ctrl-C.
install --no-deps "vllm==$vllm" >&2 | fetch_source
install_dependencies >&2 | "${@:-true}"
