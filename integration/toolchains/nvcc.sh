#!/usr/bin/env bash
# usage: eval "$(nvcc.sh PREFIX)"
# Makes sure that the build finds an nvcc: the machine's own, or else NVIDIA's wheels in PREFIX.
set -euo pipefail

for candidate in "${CUDACXX:-nvcc}" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; do
  if command -v "$candidate" >/dev/null; then exit 0; fi
done

prefix=$(realpath -m "$1")
root=$prefix/nvidia/cu13
if [ ! -e "$prefix/ready" ]; then
  echo "No nvcc was found: installing CUDA 13.0's into $prefix." >&2
  python3 -m pip install -qq --upgrade --target "$prefix" \
    nvidia-{cuda-nvcc,cuda-crt,cuda-cccl,cuda-runtime,nvvm}==13.0.\* >&2
  ln -sfn lib "$root/lib64"
  ln -sf libcudart.so.13 "$root/lib/libcudart.so"
  touch "$prefix/ready"
fi
printf 'export CUDACXX=%q\n' "$root/bin/nvcc"
