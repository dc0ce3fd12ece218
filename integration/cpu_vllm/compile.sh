#!/usr/bin/env bash
# usage: compile.sh OBJECTS
# Compiles the few CPU ops that an MLA model needs, from the sources that install.sh has fetched
# (2 minutes). Other models get attention in plain torch, from platform/. Releases on the same torch
# share the folder OBJECTS, so only the sources that differ are compiled again.
set -euo pipefail

grep -qw avx2 /proc/cpuinfo || { echo "The CPU build of vLLM needs an x86-64 CPU with AVX2." >&2; exit 1; }
objects=$(realpath -m "$1")
folder_of() { python -c "import importlib.util as u; print(*u.find_spec('$1').submodule_search_locations)"; }
torch=$(folder_of torch) library=$(folder_of vllm)/_C_AVX2.abi3.so
[ ! -e "$library" ] || exit 0

echo "Compiling vLLM's CPU ops."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$objects"
cd "$VIRTUAL_ENV/vllm-source"
flags=(-std=c++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c -mfma
  -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2
  -Icsrc -isystem "$torch/include" -isystem "$torch/include/torch/csrc/api/include"
  -isystem "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')")
libraries=(-L"$torch/lib" -Wl,-rpath,"$torch/lib" -ltorch -ltorch_cpu -lc10)

echo '#include <torch/all.h>' >"$objects/torch.h"
if [ ! -e "$objects/torch.h.gch" ]; then
  g++ "${flags[@]}" -x c++-header "$objects/torch.h" -o "$objects/torch.$$"
  mv "$objects/torch.$$" "$objects/torch.h.gch"
fi

# An object is named after its preprocessed source, in which no comment or code for Arm is left.
compile() {
  local name=$1 objects=$2 work=$3 object
  shift 3
  object=$objects/$name-$(g++ "$@" -E -P "csrc/cpu/$name.cpp" | sha256sum | cut -c-16).o
  if [ ! -e "$object" ]; then
    g++ "$@" -include "$objects/torch.h" -c "csrc/cpu/$name.cpp" -o "$object.$$"
    mv "$object.$$" "$object"
  fi
  ln -s "$object" "$work/$name.o"
}
export -f compile
printf '%s\n' torch_bindings cpu_fused_moe mla_decode utils block_table input_batch \
  sampling_kernels pos_encoding layernorm activation cpu_isa |
  xargs -P "$(nproc)" -I{} bash -euo pipefail -c 'compile "$@"' - {} "$objects" "$work" "${flags[@]}"

# The bindings also name ops that were left out (oneDNN, other attention). Those raise when called.
cd "$work"
g++ -fPIC -c -x c++ -o left_out.o - <<'CPP'
#include <stdexcept>
extern "C" void left_out() { throw std::runtime_error("this op is not in the slim CPU build"); }
CPP
{ LC_ALL=C g++ -shared -fopenmp ./*.o "${libraries[@]}" -Wl,--no-undefined,--no-demangle -o trial.so 2>&1 || true; } |
  grep -oP "undefined reference to \`\K_Z[^']+" | sort -u | sed 's/.*/-Wl,--defsym=&=left_out/' >left_out.rsp
g++ -shared -fopenmp ./*.o @left_out.rsp "${libraries[@]}" -o "$library.$$"
mv "$library.$$" "$library"
