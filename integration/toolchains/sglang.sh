#!/usr/bin/env bash
# usage: eval "$(sglang.sh PREFIX)"
# Makes a Python with SGLang for the CPU and with this checkout, for the tests (2 minutes, 2 GB).
# SGLang cannot share vLLM's environment, as they pin different versions of their libraries.
set -euo pipefail

root=$(dirname "$(realpath "$0")")/../..
recipe=$(cat "$0" "$root"/integration/cpu_sglang/{*.sh,*.txt,stand_ins/*.{py,toml}} | cksum)
prefix=$(realpath -m "$1")/${recipe%% *}

if [ ! -e "$prefix/ready" ]; then
  echo "Installing SGLang into $prefix." >&2
  "${PYTHON:-python3}" -m venv --clear "$prefix"
  PATH=$prefix/bin:$PATH "$root/integration/cpu_sglang/install.sh" >&2
  "$prefix/bin/python" -m pip install -qq --no-compile --no-warn-conflicts \
    scikit-build-core pybind11 cmake >&2
  touch "$prefix/ready"
fi
PATH=$prefix/bin:$PATH EP_PLUGIN_BACKEND=none python -m pip install -qq --no-deps \
  --no-build-isolation -e "$root" >&2
printf 'export EP_PLUGIN_TEST_SGLANG_PYTHON=%q\n' "$prefix/bin/python"
