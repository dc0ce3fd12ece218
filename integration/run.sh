#!/usr/bin/env bash
# usage: run.sh demo|test COMMAND...
# Runs COMMAND with this checkout and a real vLLM, in a virtual environment that is made on first
# use under ~/.cache/ep-plugin. The Python that it finds, and its packages, are left as they are.
set -euo pipefail

purpose=$1
shift
cd "$(dirname "$(realpath "$0")")/.."
python=${PYTHON:-python3}
cache=${EP_PLUGIN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ep-plugin}

fail() { echo "$*" >&2; exit 1; }
install() { python -m pip install -qq --disable-pip-version-check --no-warn-conflicts "$@"; }

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  fail "Python 3.11 or later is needed. Name one with PYTHON=/path/to/python."
command -v g++ >/dev/null || fail "g++ is needed. On Debian or Ubuntu: apt install g++"
"$python" -c 'import os, sys, sysconfig
sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
  fail "Python's headers are needed. On Debian or Ubuntu: apt install python3-dev"

if [ -n "${EP_PLUGIN_DEVICE:-}" ]; then device=$EP_PLUGIN_DEVICE
elif nvidia-smi -L >/dev/null 2>&1; then device=cuda
elif [ -e /dev/kfd ] && command -v hipconfig >/dev/null; then device=hip
else device=cpu
fi

# Makes the packages of the Python that was found visible behind the environment's own.
borrow_packages() {
  "$python" -c 'import site
for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print(f"import site; site.addsitedir({folder!r})")' \
    >"$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/found.pth"
}

need_pip() {
  python -m pip --version >/dev/null 2>&1 || python -m ensurepip >/dev/null ||
    fail "Python's ensurepip is needed. On Debian or Ubuntu: apt install python3-venv"
}

make_environment() {
  echo "Setting up $environment. This can take some minutes, once."
  "$python" -m venv --clear --without-pip "$environment"
  if [ "$device" = cpu ]; then
    need_pip
    integration/cpu_vllm/install.sh
    install --no-deps triton==3.6.0 # the oldest that is supported; the tests compile with it
  elif "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("vllm"))'; then
    echo "Using the vLLM of $python."
    borrow_packages
    need_pip
  elif [ "$device" = cuda ]; then
    need_pip
    install 'vllm==0.35.*'
  else
    fail "No vLLM was found, and PyPI's is for CUDA. Run this in a ROCm container with vLLM 0.35."
  fi
  install scikit-build-core pybind11 cmake
  touch "$environment/ready"
}

# A changed recipe, or another Python, gets an environment of its own.
python=$(command -v "$python")
recipe=$({
  "$python" -c 'import sys; print(sys.prefix, sys.version)'
  declare -f make_environment borrow_packages
  cat integration/cpu_vllm/{install.sh,platform/*.toml,platform/*/*.py}
} | cksum)
environment=$(realpath -m "$cache/$device-${recipe%% *}")
export VIRTUAL_ENV=$environment PATH=$environment/bin:$PATH
# Many images turn bytecode off, and then every process compiles torch and vLLM anew.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$environment/bytecode
[ -e "$environment/ready" ] || make_environment
if [ "$purpose" = test ]; then
  install -r integration/test-requirements.txt
  install --no-deps vllm-gguf-plugin==0.0.5 # its dependencies would replace torch
fi

backend=$device
if [ "$device" = cpu ]; then
  backend=none
  export VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_CPU_SIM_MULTI_NUMA=0 OMP_NUM_THREADS=1
  export CUDA_VISIBLE_DEVICES=-1 # vLLM takes an empty one to mean that a GPU will come later
elif [ "$device" = cuda ]; then
  eval "$(integration/toolchains/nvcc.sh "$cache/nvcc" || echo exit 1)"
fi
echo "Installing ep-plugin from this checkout (back end: $backend)."
EP_PLUGIN_BACKEND=$backend python -m pip install -q --disable-pip-version-check \
  --no-warn-conflicts --no-build-isolation -Cbuild-dir="build/$(basename "$environment")" -e .

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1
exec "$@"
