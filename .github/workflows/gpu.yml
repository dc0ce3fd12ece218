# The GPU tests, for a repository that has self-hosted runners with these labels. This workflow has
# not run yet. docs/development.md says what a runner needs.
name: GPU

# Not on pull requests: those would run a stranger's code on the runners.
on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: [self-hosted, linux, "${{ matrix.label }}"]
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: NVIDIA, label: nvidia, device: cuda, arch: sm_, select: "" }
          # This GPU has no FP8.
          - { name: ROCm gfx1151, label: gfx1151, device: hip, arch: gfx1151, select: not fp8 }
    env:
      EP_PLUGIN_DEVICE: ${{ matrix.device }}
      PYTORCH_ROCM_ARCH: gfx1151
      # What needs Prometheus, or SGLang for the CPU, is left to .ci/run.
      PYTEST_ADDOPTS: >-
        --require-gpu=${{ matrix.arch }} --strict-skips -k "${{ matrix.select }}"
        --deselect tests/engines/vllm/serving/test_serving_monitored.py::test_prometheus_
        --ignore tests/engines/sglang
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Install llama.cpp
        run: |
          exports=$(integration/toolchains/conda_tools.sh "$HOME/.cache/ep-plugin/conda_tools")
          eval "$exports"
          dirname "$(command -v llama-quantize)" >>"$GITHUB_PATH"

      - name: Parity of the grouped and legacy routes
        run: integration/run.sh test python -m pytest -q -m gpu tests/experts/test_mmid_parity.py

      - name: Kernels, transports and serving
        if: ${{ !cancelled() }}
        run: >-
          integration/run.sh test python -m pytest -q -m "gpu or serve"
          --ignore tests/experts/test_mmid_parity.py

      - name: The same with grouped MMID, which is opt-in on AMD
        if: ${{ !cancelled() && matrix.device == 'hip' }}
        env:
          EP_PLUGIN_MMID_GROUPED: "1"
        run: >-
          integration/run.sh test python -m pytest -q -m "gpu or serve"
          --ignore tests/experts/test_mmid_parity.py
