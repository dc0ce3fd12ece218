#!/usr/bin/env bash
# usage: eval "$(conda_tools.sh PREFIX)"
# Puts conda-forge's llama.cpp and actionlint on the PATH, for the tests (1 minute, 1 GB).
# Needs micromamba.
set -euo pipefail

packages=('llama.cpp=9222=cpu*' actionlint=1.7.12)
prefix=$(realpath -m "$1")/$(cksum <"$0" | cut -d' ' -f1)

if [ ! -e "$prefix/ready" ]; then
  command -v micromamba >/dev/null || { echo "micromamba is needed for llama.cpp." >&2; exit 1; }
  echo "Installing ${packages[*]} into $prefix." >&2
  rm -rf "$prefix"
  micromamba create -q -y -p "$prefix" -c conda-forge "${packages[@]}" >&2
  mkdir "$prefix/tools" # bin/ has more, such as a curl and an openssl
  ln -s "$prefix"/bin/{actionlint,llama-*} "$prefix/tools"
  touch "$prefix/ready"
fi
printf 'export PATH=%q:"$PATH"\n' "$prefix/tools"
