"""vLLM's own expert kernels behind the plugin's transport.

The layer keeps vLLM's method, because the loader goes by its class, and only it knows how to
prepare its weights and call its kernel. The method's kernel is rebuilt so that it communicates
with no one, and is then called on the rows that a dispatch delivers.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from ep_plugin.abi import FP8_BLOCK
from ep_plugin.engines.vllm import patches
from ep_plugin.engines.vllm.attachment import Attachment
from ep_plugin.engines.vllm.declaration import Declaring, declare_kernel
from ep_plugin.engines.vllm.layers import ignores_expert_map, kernel_names, kernels_of
from ep_plugin.engines.vllm.padding import kernels_may_skip_padding
from ep_plugin.engines.vllm.prediction import GATHER, asks_for_our_transport
from ep_plugin.engines.vllm.support import unsupported
from ep_plugin.errors import LoadError
from ep_plugin.experts.engine import EngineExperts, Needs, rows_within_scratch
from ep_plugin.ops.device import describe
from ep_plugin.options import Options

_DEEP_GEMM = ("DeepGemmExperts", "TritonOrDeepGemmExperts")


class _InPlace(Declaring, MoEPrepareAndFinalizeNoDPEPModular):
    """Quantizes as vLLM does on one GPU, unless the wire has."""

    quantized: tuple[Tensor, Tensor] | None = None  # the input of the call under way

    def supports_deferred_moe_finalize(self) -> bool:
        return False

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        if self.quantized is None:
            return super().prepare(*args, **kwargs)
        return *self.quantized, None, None, None


class EngineLayer:
    # These are set once the weights are loaded.
    _experts: EngineExperts | None = None
    _kernel: Any = None

    def __init__(
        self, config: Any, options: Options, moe: Any, reason: str, make_method: Callable[[], Any]
    ) -> None:
        self.attachment = Attachment(config, options, moe)
        self._config, self._options, self._moe, self._reason = config, options, moe, reason
        self._in_place = _InPlace(self.attachment.output_is_reduced)
        self._prepared: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

        insists = asks_for_our_transport(options)
        if insists:  # vLLM then passes over kernels that could not follow that transport
            moe.require_decomposed_backend = True
            moe.moe_parallel_config.all2all_backend = GATHER
        try:
            self.method = make_method()
        except (NotImplementedError, ValueError) as error:
            if not insists:
                raise  # as it would without the plugin
            raise LoadError(
                f"vLLM has no experts for this layer that can run behind the plugin's transport "
                f"({error}). Choose another --moe-backend, or leave the transport to vLLM."
            ) from error
        patches.PROCESS_WEIGHTS.wrap(self._prepare_weights, self.method)

    def _prepare_weights(self, stock: Callable[[Any], None], layer: Any) -> None:
        stock(layer)  # which may build a new kernel, also when weights are reloaded
        if layer._engine is not self:
            return
        if self._experts is None and (misfit := self._misfit()):
            layer.give_back(self._config, self._options, f"{self._reason}, and {misfit}")
        else:
            self._adopt(layer)
            self._prepared.update(layer.named_parameters())

    def _misfit(self) -> str | None:
        """Why the kernels that vLLM has chosen cannot run behind our transport."""
        method, moe, kernels = self.method, self._moe, kernels_of(self.method)
        pads = method.skip_forward_padding or method.has_unpadded_output
        if method.is_monolithic:
            return "these route for themselves"
        if kernels is not None and kernels.activation_format().is_batched:
            return "these are batched"
        if pads and moe.hidden_dim != moe.hidden_dim_unpadded:
            return f"these pad a hidden size of {moe.hidden_dim_unpadded} themselves"
        # Such a method finishes a layer when this rank's last weight arrives, and the rank would
        # then wait for the others, which would wait for it in the loader's broadcast.
        load = self._config.load_config
        streams = load.load_format == "runai_streamer" and load.model_loader_extra_config.get(
            "distributed"
        )
        broadcasts = load.load_format in ("fastsafetensors", "instanttensor") or streams
        if self.attachment.dispatches and method.uses_meta_device and broadcasts:
            return f"these are quantized while --load-format {load.load_format} shares them out"
        return None

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        assert self._experts is not None
        return self.attachment.run(self._experts, x, topk_weights, topk_ids)

    def follow_parameters(self, layer: Any) -> None:
        """A reload prepares temporary parameters, and then copies them into the layer's own. A
        kernel that was built meanwhile keeps the temporary scales, which EPLB would not move."""
        for name, parameter in layer.named_parameters():
            if (prepared := self._prepared.pop(name, parameter)) is not parameter:
                prepared.data = parameter.data

    def _adopt(self, layer: Any) -> None:
        method, dispatches = self.method, self.attachment.dispatches
        kernels = None
        if method.moe_kernel is None:  # the method calls its kernels by itself
            method.moe_kernel = declare_kernel(self._moe, self.attachment.output_is_reduced)
        elif method.moe_kernel is not self._kernel:
            kernels = method.moe_kernel.fused_experts
            method.moe_kernel = mk.FusedMoEKernel(self._in_place, kernels)
        elif ignores_expert_map(kept := self._kernel.fused_experts):
            kept.process_weights_after_loading(layer)  # vLLM packs their weights only at first
        self._kernel = method.moe_kernel
        if self._experts is not None:
            return

        layer._ensure_moe_quant_config_init()
        self._experts = experts = self._describe(layer, kernels)
        self._check(experts, kernels)
        with set_forward_context(None, self._config):  # some kernels look for one
            self.attachment.open(layer, experts, experts.name, self._reason)
        if dispatches and type(kernels).__name__ in _DEEP_GEMM:
            # The load has run every call that a step can make.
            warm = resolve_name(patches.DEEP_GEMM_WARM.target)
            warm.update((layer.w13_weight.size(), layer.w2_weight.size()))

    def _describe(self, layer: Any, kernels: Any) -> EngineExperts:
        method, moe = self.method, self._moe

        def kernel(x: Tensor, weights: Tensor, ids: Tensor, scales: Tensor | None) -> Tensor:
            if scales is not None:  # vLLM then takes only the shape and type of the result from x
                self._in_place.quantized = (x, scales)
                x = x.new_empty((), dtype=moe.in_dtype).expand(x.shape)
            try:
                result: Tensor = method.apply(
                    layer=layer, x=x, topk_weights=weights, topk_ids=ids, shared_experts=None,
                    shared_experts_input=None,
                )  # fmt: skip
            finally:
                self._in_place.quantized = None
            return result

        device = torch.empty(0, device=moe.device).device
        sizes = (moe.hidden_dim, moe.intermediate_size_per_partition, moe.experts_per_token)
        chunk_rows = moe.max_num_tokens  # where nothing is dispatched, one call as in stock vLLM
        if self.attachment.dispatches:
            chunk_rows = rows_within_scratch(*sizes, moe.in_dtype.itemsize)
        warms_up = self._config.kernel_config.enable_jit_warmup
        if type(kernels).__name__ in _DEEP_GEMM:
            warms_up = envs.VLLM_DEEP_GEMM_WARMUP != "skip"
        name = kernel_names(kernels, method)
        plain = isinstance(method, UnquantizedFusedMoEMethod)
        quantized = not plain or (kernels is not None and kernels.quant_dtype is not None)
        return EngineExperts(
            kernel, self._needs(layer, kernels, device), name, quantized, device,
            moe.num_experts,
            layer._expert_map,  # the public one may be AITER's mask
            *sizes, chunk_rows, bool(warms_up),
            tuple((name, tuple(p.shape), p.dtype) for name, p in layer.named_parameters()),
        )  # fmt: skip

    def _needs(self, layer: Any, kernels: Any, device: torch.device) -> Needs:
        if kernels is None:
            return Needs(mixes_rows=True)
        quant = kernels.quant_config
        if ignores_expert_map(kernels):
            return Needs(local_ids=True)
        as_in_stock = not self.attachment.dispatches and self.attachment.router_masks_padding(layer)
        padded = kernels.activation_format() == mk.FusedMoEActivationFormat.PaddedStandard
        scales_by_row = quant.block_shape is not None or quant.per_act_token_quant
        scale_is_given = quant.a1_scale is not None or quant.a1_gscale is not None
        fp8 = describe(device).fp8
        takes_the_wire = (
            quant.quant_dtype == fp8
            and quant.block_shape is not None
            and quant.block_shape[1] == FP8_BLOCK
            and not (scale_is_given or quant.is_scale_transposed)
            and not (kernels.expects_unquantized_inputs or layer.apply_router_weight_on_input)
            and not is_deep_gemm_e8m0_used()  # then vLLM rounds its scales to powers of two
        )
        by_tensor = isinstance(quant.quant_dtype, torch.dtype) and not scales_by_row
        return Needs(
            takes_masked=(padded or as_in_stock) and kernels_may_skip_padding(),
            mixes_rows=by_tensor and not scale_is_given,
            fp8_input=fp8 if takes_the_wire else None,
        )

    def _check(self, experts: EngineExperts, kernels: Any) -> None:
        invariant = kernels is not None and kernels._supports_batch_invariance()
        if envs.VLLM_BATCH_INVARIANT and (experts.needs.mixes_rows or not invariant):
            raise unsupported(
                f"VLLM_BATCH_INVARIANT with {experts.name}, whose results depend on the batch,",
                "Unset it",
            )
