#!/usr/bin/env bash
# Installs vLLM for an x86-64 CPU with AVX2 into the active virtual environment (5 minutes, 2 GB).
# It is the official wheel, plus the few CPU ops that an MLA model needs, compiled from the official
# source package. Other models get attention in plain torch, from platform/. Upstream does not
# support this build: it is for the demo and the tests.
set -euo pipefail

vllm=0.35.0 torch=2.13.0
here=$(dirname "$(realpath "$0")")
grep -qw avx2 /proc/cpuinfo || { echo "The CPU build of vLLM needs an x86-64 CPU with AVX2." >&2; exit 1; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
install() { python -m pip install -qq --no-compile --no-warn-conflicts "$@"; }

echo "Fetching torch $torch and vLLM $vllm."
install "torch==$torch" numpy jinja2 'setuptools>=77,<81' setuptools-scm setuptools-rust wheel
VLLM_VERSION_OVERRIDE=$vllm VLLM_TARGET_DEVICE=empty \
  python -m pip download -qq --no-deps --no-binary vllm --no-build-isolation "vllm==$vllm"
tar xzf "vllm-$vllm.tar.gz" --strip-components=1 "vllm-$vllm"/{csrc,requirements/common.txt}
install "torch==$torch" numba==0.65.0 -r requirements/common.txt
install --no-deps "vllm==$vllm"
cp -r "$here/platform" platform
install --no-deps --no-build-isolation ./platform

echo "Compiling vLLM's CPU ops."
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
flags=(-std=c++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c -mfma
  -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2
  -Icsrc -I"$site/torch/include" -I"$site/torch/include/torch/csrc/api/include"
  -I"$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')")
libraries=(-L"$site/torch/lib" -Wl,-rpath,"$site/torch/lib" -ltorch -ltorch_cpu -lc10)

echo '#include <torch/all.h>' >torch.h
g++ "${flags[@]}" -x c++-header torch.h -o torch.h.gch
printf '%s\n' torch_bindings cpu_fused_moe mla_decode utils block_table input_batch \
  sampling_kernels pos_encoding layernorm activation cpu_isa |
  xargs -P "$(nproc)" -I{} g++ "${flags[@]}" -include torch.h -c csrc/cpu/{}.cpp -o {}.o

# The bindings also name ops that were left out (oneDNN, other attention). Those raise when called.
g++ -fPIC -c -x c++ -o left_out.o - <<'CPP'
#include <stdexcept>
extern "C" void left_out() { throw std::runtime_error("this op is not in the slim CPU build"); }
CPP
{ LC_ALL=C g++ -shared -fopenmp ./*.o "${libraries[@]}" -Wl,--no-undefined,--no-demangle -o trial.so 2>&1 || true; } |
  grep -oP "undefined reference to \`\K_Z[^']+" | sort -u | sed 's/.*/-Wl,--defsym=&=left_out/' >left_out.rsp
g++ -shared -fopenmp ./*.o @left_out.rsp "${libraries[@]}" -o "$site/vllm/_C_AVX2.abi3.so"
