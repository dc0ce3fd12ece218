"""Chooses each layer's method from the formats of its tensors."""

import logging
from math import gcd
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm_gguf_plugin.quantization import DEQUANT_TYPES

from ep_plugin.checkpoints.gguf.checkpoint import StoredTensor
from ep_plugin.checkpoints.gguf.folder import ModelFolder
from ep_plugin.checkpoints.gguf.weights import GgufWeights
from ep_plugin.engines.vllm.compatibility import GGUF_FORMAT
from ep_plugin.engines.vllm.gguf.experts import GgufExpertsMethod
from ep_plugin.engines.vllm.gguf.linear import PackedLinearMethod
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.options import Options

_IQ4_NL_RUN = 256  # weights, of which its kernel writes all, though a block has only 32

logger = logging.getLogger(__name__)

# Attention takes these layers' weights apart or joins them to others, so they are dequantized.
_READ_DIRECTLY = (".kv_b_proj", ".indexer.wk", ".wo_a")


class GgufConfig(QuantizationConfig):
    # The front end sets these, and they travel to the workers with the configuration.
    weights: GgufWeights
    folder: ModelFolder

    def get_name(self) -> str:
        return GGUF_FORMAT

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 60

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GgufConfig":
        return cls()

    def experts_method(self, config: Any, options: Options, moe: Any, prefix: str) -> Any:
        return GgufExpertsMethod(config, options, moe, self.weights, prefix)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | VocabParallelEmbedding):
            return None
        if not prefix.endswith(_READ_DIRECTLY):
            parent, dot, name = prefix.rpartition(".")
            parts = self.packed_modules_mapping.get(name, [name])
            names = [f"{parent}{dot}{part}.weight" for part in parts]
            tensors = {name: self.weights.plain[name] for name in names}
            if all(_can_stay_packed(layer, tensor) for tensor in tensors.values()):
                return PackedLinearMethod(tensors)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _can_stay_packed(layer: Any, tensor: StoredTensor) -> bool:
    if tensor.block == 1:
        return False
    if tensor.type not in DEQUANT_TYPES:
        why = "vllm-gguf-plugin has no kernel for it"
    elif getattr(layer, "input_size_per_partition", tensor.shape[-1]) % tensor.block:
        why = "this TP size cuts its blocks"
    elif tensor.type.name == "IQ4_NL" and _unpacked_at_once(layer) % _IQ4_NL_RUN:
        why = "vllm-gguf-plugin's kernel would write past its end"
    else:
        return True
    log_as_vllm_does()
    logger.warning("ep-plugin: %s (%s) is dequantized: %s.", tensor.name, tensor.format, why)
    return False


def _unpacked_at_once(layer: Any) -> int:
    """What divides the number of weights in any call: some rows of an embedding, or some of the
    matrices that a layer joins."""
    if isinstance(layer, VocabParallelEmbedding):
        return int(layer.embedding_dim)
    cols = getattr(layer, "input_size_per_partition", layer.input_size)
    return int(cols * gcd(*layer.output_partition_sizes))
