"""vLLM's own CPU platform, on the ops that compile.sh builds and with no Triton."""

import os
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class SlimCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> Any:
        return CpuArchEnum.OTHER  # for X86, vLLM insists on triton-cpu, which is not on PyPI

    @classmethod
    def import_kernels(cls) -> None:
        library = Path(vllm.__file__).with_name("_C_AVX2.abi3.so")
        if library.exists():  # `make check-vllm-interface` does without it
            torch.ops.load_library(str(library))
        # Where the processor has AMX, vLLM gives small BF16 layers to ops that this build lacks.
        torch.cpu._is_amx_tile_supported = lambda: False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        vllms = super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        return vllms if attn_selector_config.use_mla else "slim_cpu.attention.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # imports vLLM once, not per process
