"""Fills a model from the GGUF, one tensor at a time."""

from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ep_plugin.engines.vllm.gguf.experts import GgufExpertsMethod
from ep_plugin.engines.vllm.gguf.linear import PackedLinearMethod


class GgufLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """The file is on this machine already."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        """Layers that keep blocks read their own share. vLLM's loader places the rest."""
        packed: set[str] = set()
        for module in model.modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, PackedLinearMethod):
                packed.update(method.tensors)
            if isinstance(method, PackedLinearMethod | GgufExpertsMethod):
                method.load(module)
        model.load_weights(model.quant_config.weights.dequantized(packed, model_config.dtype))
