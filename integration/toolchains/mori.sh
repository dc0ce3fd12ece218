#!/usr/bin/env bash
# usage: eval "$(mori.sh PREFIX)"
# Unpacks the amd-mori wheel for the tests, which run its Python and none of its native code (9 MB).
# It is not installed: vLLM would find it, and try to load it.
set -euo pipefail

version=1.2.4
prefix=$(realpath -m "$1")/$version

if [ ! -e "$prefix/ready" ]; then
  echo "Unpacking amd-mori $version into $prefix." >&2
  rm -rf "$prefix"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  # There is no wheel for most Pythons, and the tests can use any.
  python3 -m pip download -qq --no-deps --only-binary :all: --python-version 3.12 \
    --platform manylinux_2_39_x86_64 -d "$work" "amd-mori==$version" >&2
  python3 -m zipfile -e "$work"/*.whl "$prefix"
  touch "$prefix/ready"
fi
printf 'export EP_PLUGIN_TEST_MORI=%q\n' "$prefix"
