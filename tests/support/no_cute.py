"""For hosts without CuTe DSL, vLLM's own Triton kernels run where its V3.2 and V4 need that on
CUDA. For a server: --worker-extension-cls support.no_cute.Extension
"""

import sys
from types import SimpleNamespace

from vllm.models.deepseek_v4.compressor import compress_norm_rope_store_triton


def _compress(store_full_kv, store_full_fp8, **arguments):
    assert not store_full_kv
    compress_norm_rope_store_triton(**arguments)


sys.modules["vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl"] = SimpleNamespace(
    _SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL=_compress
)
sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = SimpleNamespace(
    fused_q_cutedsl=None, is_fused_q_cutedsl_supported=lambda *_, **__: False
)


class Extension:
    """A worker imports this module for it."""
