#!/usr/bin/env bash
# Installs SGLang for an x86-64 CPU into the active virtual environment (2 minutes, 2 GB). It is the
# official wheel with nothing compiled: attention and experts run in plain torch, and stand_ins/
# takes the place of SGLang's kernels. Upstream does not support this build: it is for the tests.
set -euo pipefail

sglang=1.0.1 torch=2.13.0
here=$(dirname "$(realpath "$0")")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
install() { python -m pip install -qq --no-compile --no-warn-conflicts "$@"; }

echo "Fetching torch $torch and SGLang $sglang."
install "torch==$torch" -r "$here/requirements.txt"
cp -r "$here/stand_ins" "$work"
install --no-deps "sglang==$sglang" triton==3.6.0 torchvision==0.29.1 "$work/stand_ins"

# SGLang only imports torchvision. This file fails unless its native part fits this build of torch.
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
: >"$site/torchvision/_meta_registrations.py"
