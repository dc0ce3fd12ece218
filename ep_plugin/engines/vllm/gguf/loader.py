"""Fills a model from the GGUF, one tensor at a time."""

import logging
from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm_gguf_plugin import ops

from ep_plugin.engines.vllm.gguf.experts import GgufExpertsMethod
from ep_plugin.engines.vllm.gguf.linear import PackedLinearMethod

logger = logging.getLogger(__name__)


class GgufLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """The file is on this machine already."""

    def load_model(self, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        self._weights = vllm_config.quant_config.weights  # which not every model keeps
        return super().load_model(vllm_config, *args, **kwargs)

    def load_weights(self, model: Any, model_config: Any) -> None:
        """Layers that keep blocks read their own share. vLLM's loader places the rest."""
        packed: set[str] = set()
        for module in model.modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, PackedLinearMethod):
                packed.update(method.tensors)
            if isinstance(method, PackedLinearMethod | GgufExpertsMethod):
                method.load(module)
        if packed and not current_platform.is_cpu() and not ops._CUDA_ENABLED:
            logger.warning(
                "ep-plugin: vllm-gguf-plugin's extension is off or did not load, so the layers "
                "outside the routed experts run on its Triton kernels. To have the extension, "
                "build that plugin from source for this torch."
            )
        model.load_weights(self._weights.dequantized(packed, model_config.dtype))
