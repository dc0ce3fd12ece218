#!/usr/bin/env bash
# usage: run.sh demo|test|interface|bare COMMAND...
# Runs COMMAND with this checkout, in a virtual environment that is made on first use under
# ~/.cache/ep-plugin. The Python that it finds, and its packages, are left as they are.
#   demo       a real vLLM: the newest tested release, or the one that EP_PLUGIN_VLLM names
#   test       the same, with the tests' tools
#   interface  as test, but on the CPU vLLM's ops are not compiled, so it serves nothing
#   bare       no engine, only torch, Triton and pytest
set -euo pipefail

newest=0.36.0
purpose=$1 release=${EP_PLUGIN_VLLM:-$newest}
shift
cd "$(dirname "$(realpath "$0")")/.."
python=${PYTHON:-python3}
cache=${EP_PLUGIN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ep-plugin}

fail() { echo "$*" >&2; exit 1; }
install() {
  python -m pip install -qq --no-compile --disable-pip-version-check --no-warn-conflicts "$@"
}
has() { "$python" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$1'))"; }

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  fail "Python 3.11 or later is needed. Name one with PYTHON=/path/to/python."
command -v g++ >/dev/null || fail "g++ is needed. On Debian or Ubuntu: apt install g++"
"$python" -c 'import os, sys, sysconfig
sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
  fail "Python's headers are needed. On Debian or Ubuntu: apt install python3-dev"

if [ "$purpose" = bare ]; then device=bare
elif [ -n "${EP_PLUGIN_VLLM:-}" ]; then device=cpu # on a GPU, each release needs another torch
elif [ -n "${EP_PLUGIN_DEVICE:-}" ]; then device=$EP_PLUGIN_DEVICE
elif nvidia-smi -L >/dev/null 2>&1; then device=cuda
elif [ -e /dev/kfd ] && command -v hipconfig >/dev/null; then device=hip
else device=cpu
fi

# Makes the packages of another Python visible behind the environment's own.
borrow_packages() {
  "$1" -c 'import site
for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print(f"import site; site.addsitedir({folder!r})")' \
    >"$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/found.pth"
}

need_pip() {
  python -m pip --version >/dev/null 2>&1 || python -m ensurepip >/dev/null ||
    fail "Python's ensurepip is needed. On Debian or Ubuntu: apt install python3-venv"
}

make_environment() {
  if [ "$device" = cpu ]; then
    need_pip
    integration/cpu_vllm/install.sh $newest "${compile[@]}"
    install --no-deps triton==3.6.0 # the oldest that is supported; the tests compile with it
  elif [ "$device" = bare ]; then
    borrow_packages "$python"
    need_pip
    has torch || install 'torch>=2.11'
    install filelock gguf hypothesis pytest triton
  elif has vllm; then
    echo "Using the vLLM of $python."
    borrow_packages "$python"
    need_pip
  elif [ "$device" = cuda ]; then
    need_pip
    install "vllm==$newest"
  else
    fail "No vLLM was found, and PyPI's is for CUDA. Run this in vLLM's ROCm container."
  fi
  install scikit-build-core pybind11 cmake
}

# It holds only what differs from the newest release's environment.
make_other_release() {
  borrow_packages "$base/bin/python"
  integration/cpu_vllm/install.sh "$release" "${compile[@]}"
}

# Activates the environment $1, which the function $2 fills on first use.
enter() {
  export VIRTUAL_ENV=$1 PATH=$1/bin:$PATH
  [ ! -e "$1/ready" ] || return 0
  echo "Setting up $1. This can take some minutes, once."
  "$python" -m venv --clear --without-pip "$1"
  "$2"
  touch "$1/ready"
}

# A changed recipe, or another Python, gets an environment of its own.
python=$(command -v "$python")
recipe=$({
  "$python" -c 'import sys; print(sys.prefix, sys.version)'
  echo $newest
  declare -f make_environment make_other_release borrow_packages
  cat integration/cpu_vllm/{*.sh,platform/*.toml,platform/*/*.py}
} | cksum)
base=$(realpath -m "$cache/$device-${recipe%% *}")
compile=(integration/cpu_vllm/compile.sh "$base/objects")
[ "$purpose" != interface ] || compile=(true)
# Many images turn bytecode off, and then every process compiles torch and vLLM anew.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$base/bytecode
enter "$base" make_environment
if [ "$purpose" = test ] || [ "$purpose" = interface ]; then
  install -r integration/test-requirements.txt
  install --no-deps vllm-gguf-plugin==0.0.5 # its dependencies would replace torch
fi
[ "$device" != cpu ] || [ "$release" = $newest ] || enter "$base-vllm-$release" make_other_release

backend=$device
if [ "$device" = bare ]; then
  backend=none
  export OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=-1
elif [ "$device" = cpu ]; then
  backend=none
  "${compile[@]}"
  export VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_CPU_SIM_MULTI_NUMA=0 OMP_NUM_THREADS=1
  export CUDA_VISIBLE_DEVICES=-1 # vLLM takes an empty one to mean that a GPU will come later
elif [ "$device" = cuda ]; then
  eval "$(integration/toolchains/nvcc.sh "$cache/nvcc" || echo exit 1)"
fi
echo "Installing ep-plugin from this checkout (back end: $backend)."
EP_PLUGIN_BACKEND=$backend python -m pip install -q --disable-pip-version-check --no-warn-conflicts \
  --no-build-isolation -Cbuild-dir="build/$(basename "$VIRTUAL_ENV")" -e .

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1
exec "$@"
