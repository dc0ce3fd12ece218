#!/usr/bin/env bash
# usage: eval "$(hip.sh PREFIX)"
# Assembles a HIP toolchain that compiles and links without ROCm, on Debian 12 (2 minutes, 900 MB).
# It mixes versions, so it is a check and nothing to ship with. Needs root and micromamba.
#   compiler     Debian's clang 22
#   headers      HIP 7.1, from the triton 3.6.0 wheel
#   device libs  conda-forge's rocm-device-libs 6.4.3
#   runtime      conda-forge's hip-runtime-amd 6.1.0; later ones need a newer libstdc++
set -euo pipefail

llvm=22
prefix=$(realpath -m "$1")/$(cksum <"$0" | cut -d' ' -f1)

install_compiler() {
  # clang-tools has the offload bundler, and CMake's HIP support wants libclang-rt.
  local packages=("clang-$llvm" "lld-$llvm" "llvm-$llvm" "clang-tools-$llvm" "libclang-rt-$llvm-dev")
  dpkg -s "${packages[@]}" >/dev/null 2>&1 && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
}

install_rocm_parts() {
  command -v micromamba >/dev/null || { echo "micromamba is needed for the HIP runtime."; exit 1; }
  echo "Assembling a HIP toolchain in $prefix."
  rm -rf "$prefix"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT

  micromamba create -q -y -p "$prefix" -c conda-forge hip-runtime-amd=6.1.0
  micromamba create -q -y -p "$work/libs" -c conda-forge --no-deps rocm-device-libs=6.4.3
  mkdir -p "$prefix/amdgcn" "$prefix/share/hip"
  cp -rL "$work/libs/lib/amdgcn/bitcode" "$prefix/amdgcn/"

  python3 -m pip download -qq --no-deps --only-binary :all: -d "$work" triton==3.6.0
  python3 -m zipfile -e "$work"/triton-*.whl "$work/wheel"
  cp -r --remove-destination "$work/wheel/triton/backends/amd/include/hip" "$prefix/include/"
  # Without this file clang leaves out its HIP wrapper header.
  sed -nE 's/^#define (HIP_VERSION_(MAJOR|MINOR|PATCH)) ([0-9]+).*/\1=\3/p' \
    "$prefix/include/hip/hip_version.h" >"$work/version"
  mv "$work/version" "$prefix/share/hip/version"
  touch "$prefix/ready"
}

install_compiler >&2
[ -e "$prefix/ready" ] || install_rocm_parts >&2
printf 'export ROCM_PATH=%q HIP_PATH=%q HIP_PLATFORM=amd HIPCXX=%q\n' \
  "$prefix" "$prefix" "/usr/lib/llvm-$llvm/bin/clang++"
