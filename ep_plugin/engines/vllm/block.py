"""Takes over the rest of an MoE block, around routed experts that are the plugin's: the router,
and the shared expert, which then is one more expert of the same matmuls.

A part is taken only after it has given what vLLM's own gives. One that has not stays vLLM's, and
the log says so.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul, SiluAndMulWithClamp
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ep_plugin.engines.stacked import Stacked
from ep_plugin.engines.vllm import patches
from ep_plugin.engines.vllm.router import RunnersRouter
from ep_plugin.engines.vllm.support import offloads
from ep_plugin.engines.vllm.worker import state_of
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.runtime.runtime import Runtime

logger = logging.getLogger(__name__)

_MLP_PARTS = {"gate_up_proj", "down_proj", "act_fn"}
_TRIED_TOKENS = 8
_OURS, _TAKEN = "ep_plugin_has_experts", "ep_plugin_has_shared_experts"


class Block:
    def __init__(
        self, config: VllmConfig, runner: Any, stacked: Stacked | None, runtime: Runtime
    ) -> None:
        """`stacked` is how the routed experts' tensors lie, if they have a checkpoint's layout."""
        self._config, self._runner, self._stacked = config, runner, stacked
        self._router, self._announce = RunnersRouter(runner), runtime.announce
        self._mlp: Any = None  # once it is ours

    def take_over(self, experts: Experts, is_alone: bool) -> None:
        """After the whole model has loaded, and before it is compiled."""
        runner, router = self._runner, self._router
        vars(runner)[_OURS] = True
        patches.COMPILE_FACTORS.wrap(_with_taken_layers)
        why_router = self._why_not() or router.why_not()
        why_router = why_router or self._try_once("router", router.rule(), router.fault)
        if why_router:
            return self._announce(f"router=engine ({why_router})")
        router.install()
        if runner.shared_experts is None:
            return self._announce("router=plugin")
        mlp = runner.shared_experts._layer
        if why_shared := self._why_not_shared(mlp, experts, is_alone):
            return self._announce(f"router=plugin shared_experts=engine ({why_shared})")
        self._announce("router=plugin shared_experts=plugin")

        # The runner then sees a layer with no shared expert and no factor. Hidden like this, and
        # not removed, the module keeps its names in the state dict.
        self._mlp, router.output_scale = mlp, runner.routed_scaling_factor
        vars(runner).update(_shared_experts=None, routed_scaling_factor=1.0, **{_TAKEN: True})
        runner._forward_entry = runner._select_forward()

    @property
    def linears(self) -> tuple[Any, ...]:
        """The layers whose parameters complete() reads."""
        return () if self._mlp is None else (self._mlp.gate_up_proj, self._mlp.down_proj)

    def complete(self, experts: Experts) -> Experts:
        """With the shared expert, as its parameters are now, if that is ours."""
        return experts if self._mlp is None else self._with_shared(experts, self._mlp)

    def _with_shared(self, experts: Experts, mlp: Any) -> Experts:
        assert self._stacked is not None
        limit = getattr(mlp.act_fn, "swiglu_limit", None)
        return replace(experts, shared=self._stacked.mlp(mlp.gate_up_proj, mlp.down_proj, limit))

    def _why_not(self) -> str | None:
        runner = self._runner
        if type(runner) is not MoERunner:
            return f"the layer is a {type(runner).__name__}"
        if runner.routed_experts.trial is not None:  # these parts first run in the server itself
            return "only the routed experts were measured here"
        if runner.shared_expert_gate is not None:
            return "it also weighs the shared expert"
        if self._config.lora_config is not None:
            return "LoRA"
        if offloads(self._config):
            return "offloading"
        return None

    def _why_not_shared(self, mlp: Any, experts: Experts, is_alone: bool) -> str | None:
        runner, moe = self._runner, self._runner.moe_config
        if not is_alone:
            return "they run beside the dispatch"
        if runner.routed_input_transform is not None or runner.routed_output_transform is not None:
            return "the routed experts have a projection around them"
        if moe.in_dtype == torch.float16:
            return "FP16 needs the routed factor apart"
        parts = {name for name, _ in mlp.named_children()}
        is_plain = parts == _MLP_PARTS and type(mlp.act_fn) in (SiluAndMul, SiluAndMulWithClamp)
        if not is_plain or mlp.down_proj.reduce_results:
            return "they are not a plain SwiGLU"
        if self._stacked is None or not self._stacked.holds(mlp.gate_up_proj, mlp.down_proj):
            return "they are not stored as the routed ones are"
        whole = self._with_shared(experts, mlp)
        sizes = whole.warm_up_rows(moe.experts_per_token, moe.max_num_tokens, 1)
        if not whole.fuses_shared(sizes, moe.experts_per_token, moe.in_dtype):
            return "these kernels have no place for them"
        methods = (type(part.quant_method) for part in (mlp.gate_up_proj, mlp.down_proj))
        kind = (type(mlp), *methods, mlp.down_proj.weight.shape, experts.traits)
        return self._try_once("shared expert", kind, lambda: self._fault(mlp, whole, sizes))

    def _fault(self, mlp: Any, whole: Experts, sizes: list[int]) -> str | None:
        """Each kernel must give vLLM's result, where the routed experts have no weight."""
        moe, traits = self._runner.moe_config, whole.traits
        random = torch.Generator().manual_seed(0)
        x = torch.randn((_TRIED_TOKENS, traits.hidden), generator=random, device="cpu")
        x = x.to(traits.device, moe.in_dtype)
        wanted: Tensor = mlp(x).float()
        for size in sizes if x.is_cuda else [_TRIED_TOKENS]:
            rows = torch.arange(size, device=x.device) % _TRIED_TOKENS
            ids = rows.int()[:, None].repeat(1, moe.experts_per_token) % traits.num_global
            got, weights = torch.empty_like(x[rows]), torch.zeros_like(ids, dtype=torch.float32)
            whole.run(x[rows], weights, ids, got, UNTIMED, None)
            error, norm = (got - wanted[rows]).norm(dim=1), wanted[rows].norm(dim=1)
            if not (error <= 2 * traits.tolerance * norm).all():  # both sides round
                return f"with {size} token(s) it is off vLLM's by {(error / norm).max():.0%}"
        return None

    def _try_once(self, part: str, kind: object, fault: Callable[[], str | None]) -> str | None:
        tried = state_of(self._config).tried
        if kind not in tried:
            with torch.no_grad():
                tried[kind] = fault()
            if tried[kind]:
                logger.warning(
                    "ep-plugin: the plugin's %s is not used: %s. Please report this.",
                    part, tried[kind],
                )  # fmt: skip
        return tried[kind] and "the plugin's failed its check"


def _with_taken_layers(stock: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    layers = config.compilation_config.static_forward_context
    taken = {
        part: [name for name, layer in layers.items() if getattr(layer, part, False)]
        for part in (_OURS, _TAKEN)
    }
    return stock(config, *args, **kwargs) | {part: own for part, own in taken.items() if own}
