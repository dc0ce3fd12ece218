# vLLM with ep-plugin, for NVIDIA GPUs. This file has not been built. From the repository's root:
#
#   docker build -f integration/containers/cuda.Dockerfile -t ep-plugin:cuda .

# Any image with vLLM 0.35 or 0.36, pip, g++, Python's headers and nvcc.
ARG BASE_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${BASE_IMAGE}

# Not named TORCH_CUDA_ARCH_LIST: an ENV of that name in the base image would win over it.
ARG ARCHITECTURES="8.0;9.0;10.0;12.0+PTX"
RUN --mount=type=bind,target=/tmp/ep-plugin,rw \
    EP_PLUGIN_BACKEND=cuda TORCH_CUDA_ARCH_LIST="${ARCHITECTURES}" \
    python3 -m pip install -v --no-cache-dir /tmp/ep-plugin

COPY integration/configs /etc/ep-plugin
ENTRYPOINT ["vllm", "serve"]
