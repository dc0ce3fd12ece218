# vLLM with ep-plugin, for AMD GPUs. This file has not been built. From the repository's root:
#
#   docker build -f integration/containers/rocm.Dockerfile -t ep-plugin:rocm .

# Any image with vLLM 0.35 or 0.36, pip, g++, Python's headers and ROCm's compiler.
ARG BASE_IMAGE=vllm/vllm-openai-rocm:v0.36.0
FROM ${BASE_IMAGE}

# Not named PYTORCH_ROCM_ARCH: an ENV of that name in the base image would win over it.
ARG ARCHITECTURES="gfx942;gfx950"
# The default image has MORI already. "[mori]" adds it to another one; see docs/mori.md.
ARG EXTRAS=""
RUN --mount=type=bind,target=/tmp/ep-plugin,rw \
    EP_PLUGIN_BACKEND=hip PYTORCH_ROCM_ARCH="${ARCHITECTURES}" \
    python3 -m pip install -v --no-cache-dir "/tmp/ep-plugin${EXTRAS}"

COPY integration/configs /etc/ep-plugin
ENTRYPOINT ["vllm", "serve"]
