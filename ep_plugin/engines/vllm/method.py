"""The plugin as one of vLLM's MoE methods: it holds the weights, and runs the routed layer."""

from abc import abstractmethod
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ep_plugin.engines.stacked import Stacked
from ep_plugin.engines.vllm.attachment import Attachment
from ep_plugin.engines.vllm.block import Block
from ep_plugin.engines.vllm.declaration import declare_kernel
from ep_plugin.engines.vllm.support import offloads
from ep_plugin.experts.swiglu import Experts
from ep_plugin.options import Options
from ep_plugin.tuning.settings import TileSpan


class PluginMethod(FusedMoEMethodBase):
    # These are set once the weights are loaded.
    moe_kernel: Any
    _tuned: tuple[TileSpan, ...] = ()
    _block: Block | None = None
    _stacked: Stacked | None = None  # where the parameters have a checkpoint's layout
    _kept: tuple[object, Experts] | None = None  # views, after the addresses that they were made of

    def __init__(
        self, config: VllmConfig, options: Options, moe: FusedMoEConfig, weight_format: str
    ) -> None:
        super().__init__(moe)
        self.attachment = Attachment(config, options, moe)
        self._format, self._offloads = weight_format, offloads(config)

    @property
    def supports_eplb(self) -> bool:
        """EPLB swaps the contents of physical experts, in place and between steps, and the router
        gives physical ids. So the transports' map stays true, and no copy of a weight is kept."""
        return True

    def pad_for_eplb(self, weights: list[Tensor]) -> list[Tensor]:
        """What EPLB is to move, given the parameters, each as [local experts, elements]."""
        return weights

    def process_weights_after_loading(self, layer: Any) -> None:
        self._kept = None
        if self.moe_kernel is None:  # not again when weights are reloaded
            self._tuned = self.attachment.open(layer, self._experts(layer), self._format)
            self.moe_kernel = declare_kernel(self.moe, self.attachment.output_is_reduced)

    def take_block(self, layer: Any) -> None:
        """Once the gate and the shared experts are in their final form too."""
        if self._block is None:
            self._block = self.attachment.take_block(layer, self._experts(layer), self._stacked)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """None: vLLM is to neither quantize for these experts nor warm up its own kernels."""

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return self.attachment.run(self._current(layer), x, topk_weights, topk_ids)

    def _current(self, layer: Any) -> Experts:
        """Making the views costs the host as much as launching the kernels, which a step outside a
        graph waits for. They hold their memory, so those of offloaded weights are not kept."""
        modules = (layer, *(self._block.linears if self._block else ()))
        tensors = (layer.expert_map, *(p for own in modules for p in own._parameters.values()))
        addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
        if self._kept is not None and self._kept[0] == addresses:
            return self._kept[1]
        experts = self._experts(layer)
        if self._block is not None:
            experts = self._block.complete(experts)
        self._kept = None if self._offloads else (addresses, experts)
        return experts

    @abstractmethod
    def _experts(self, layer: Any) -> Experts:
        """Views of the parameters as they are now: offloading and reloading replace their data."""
