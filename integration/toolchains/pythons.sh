#!/usr/bin/env bash
# usage: eval "$(pythons.sh PREFIX)"
# Makes Python 3.12 and 3.13 with conda-forge's torch for the CPU, which is a small part of PyPI's
# size (1 minute, 2 GB). `make check-python` takes them. Needs micromamba.
set -euo pipefail

prefix=$(realpath -m "$1")/$(cksum <"$0" | cut -d' ' -f1)

make_python() {
  micromamba create -q -y -p "$prefix/$1" -c conda-forge --no-pyc "python=$1" "$2" >&2
}

if [ ! -e "$prefix/ready" ]; then
  command -v micromamba >/dev/null || { echo "micromamba is needed for Python 3.12." >&2; exit 1; }
  echo "Installing Python 3.12 and 3.13 into $prefix." >&2
  rm -rf "$prefix"
  make_python 3.12 'pytorch=2.13=cpu_generic*'
  make_python 3.13 'pytorch=2.14=cpu*'
  touch "$prefix/ready"
fi
for version in 3.12 3.13; do
  printf 'export EP_PLUGIN_TEST_PYTHON_%s=%q\n' "${version/./_}" "$prefix/$version/bin/python"
done
