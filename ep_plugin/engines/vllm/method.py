"""The plugin as one of vLLM's MoE methods: it holds the weights, and runs the routed layer."""

from abc import abstractmethod
from typing import Any

from torch import Tensor
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from ep_plugin.engines.vllm.declaration import declare_kernel
from ep_plugin.engines.vllm.runtime import Runtime
from ep_plugin.experts import Experts
from ep_plugin.experts.tilings import Tuned
from ep_plugin.layer import RoutedLayer
from ep_plugin.options import Options


class PluginMethod(FusedMoEMethodBase):
    # These are set once the weights are loaded.
    moe_kernel: Any
    _routed: RoutedLayer
    _tuned: tuple[Tuned, ...] = ()

    def __init__(self, config: Any, options: Options, moe: Any, weight_format: str) -> None:
        super().__init__(moe)
        self._runtime = Runtime.of(config, options)
        self._format = weight_format
        self._dispatches: bool = moe.moe_parallel_config.use_all2all_kernels
        self._runtime.check_profile(self._dispatches)
        # The logical expert that each physical one is loaded with.
        self.initial_experts: list[int] = EplbState.build_initial_global_physical_to_logical_map(
            moe.num_logical_experts, moe.num_experts - moe.num_logical_experts
        )

    @property
    def supports_eplb(self) -> bool:
        """EPLB swaps the contents of physical experts, in place and between steps, and the router
        gives physical ids. So the transports' map stays true, and no copy of a weight is kept."""
        return True

    def pad_for_eplb(self, weights: list[Tensor]) -> list[Tensor]:
        """What EPLB is to move, given the parameters, each as [local experts, elements]."""
        return weights

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.moe_kernel is None:  # not again when weights are reloaded
            self._routed, self._tuned = self._runtime.add_layer(
                layer.layer_name, self.moe, self._experts(layer), self._dispatches, self._format
            )
            self.moe_kernel = declare_kernel(self.moe, output_is_reduced=self._dispatches)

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
        """The runner applies the shared experts and the routed scaling factor."""
        context = get_forward_context()
        self._runtime.lifecycle.note_step()
        # These sizes are the same on all ranks, and already divided under sequence parallelism.
        sizes = context.dp_metadata.get_chunk_sizes_across_dp_rank() if self._dispatches else None
        # The routers of the CPU and of AITER send padding to experts, as if it were tokens.
        masked = context.no_compile_layers[layer.layer_name].router.masks_padding
        if not masked and (is_padding := get_moe_padding_mask(len(x))) is not None:
            topk_ids = topk_ids.masked_fill(is_padding[:, None], -1)
        return self._routed(
            self._experts(layer),
            x.contiguous(),
            topk_weights.float().contiguous(),
            topk_ids.int().contiguous(),
            bound=max(sizes) if sizes else len(x),
        )

    @abstractmethod
    def _experts(self, layer: Any) -> Experts:
        """Views of the parameters as they are now: offloading and reloading replace their data."""
