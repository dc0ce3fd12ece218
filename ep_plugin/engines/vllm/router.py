"""Puts the plugin's kernels inside vLLM's gate and router, where it knows their rule.

Only the arithmetic is replaced. EPLB's mapping and counts, the capture of routed experts and any
hook on the gate stay around it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ep_plugin.engines.vllm import patches
from ep_plugin.experts.router import Choices, Router

# By exact class, as a subclass may route in any way. The others also draw on tables or functions.
_KNOWN = ("GroupedTopKRouter", "FusedTopKRouter", "FusedTopKBiasRouter", "CPURouter")
_EXTRAS = ("_hash_indices_table", "bias_vl", "custom_routing_function", "num_fused_shared_experts")
_GATES = ("GateLinear", "ReplicatedLinear")

TRIED_TOKENS = 64
AGREEING = 0.9  # of those; the rest may be ties


class RunnersRouter:
    def __init__(self, runner: Any) -> None:
        self._gate, self._router = runner.gate, runner.router
        self.output_scale = 1.0  # that the runner leaves to the weights

    def why_not(self) -> str | None:
        router, gate = self._router, self._gate
        if not _is_vllms(router, _KNOWN):
            return f"it is a {type(router).__name__}"
        for name in _EXTRAS:
            if (value := getattr(router, name, None)) is not None and (
                torch.is_tensor(value) or value
            ):
                return f"it has {name.strip('_')}"
        is_plain = _is_vllms(gate, _GATES) and type(gate.quant_method) is UnquantizedLinearMethod
        if not is_plain or gate.bias is not None or gate.weight.ndim != 2:
            return "its gate is not a plain matrix that the layer applies"
        return self._now().why_not()

    def rule(self) -> tuple[object, ...]:
        """Routers that are equal in this need be tried only once."""
        ours = self._now()
        described = (value for value in vars(ours).values() if not torch.is_tensor(value))
        return type(self._router), ours.gate.shape, *described

    def fault(self) -> str | None:
        """Tries both on the same logits."""
        ours, random = self._now(), torch.Generator().manual_seed(0)
        size = (TRIED_TOKENS, len(ours.gate))
        logits = torch.randn(size, generator=random, dtype=torch.float32, device="cpu")
        logits = logits.to(ours.gate.device)
        x = ours.gate.new_zeros((TRIED_TOKENS, ours.gate.shape[1]))
        got, wanted = (
            torch.zeros_like(logits).scatter_(1, ids.long(), weights.float())
            for weights, ids in (
                ours.choose(logits),
                self._router._compute_routing(x, logits.clone(), torch.int32),
            )
        )
        agreeing = int(got.isclose(wanted, rtol=0.01, atol=0).all(1).sum())
        if agreeing < AGREEING * TRIED_TOKENS:
            return f"it agrees with vLLM's on only {agreeing} of {TRIED_TOKENS} tokens"
        return None

    def install(self) -> None:
        patches.GATE.wrap(self._logits, self._gate)
        patches.COMPUTE_ROUTING.wrap(self._choose, self._router)

    def _now(self) -> Router:
        """Offloading and reloading replace the parameters' data."""
        router, weight = self._router, self._gate.weight
        grouped = getattr(router, "use_grouped_topk", hasattr(router, "topk_group"))
        groups, kept = (router.num_expert_group, router.topk_group) if grouped else (1, 1)
        return Router(
            weight, router.top_k, router.scoring_func,
            getattr(router, "e_score_correction_bias", None), groups, kept,
            router.renormalize, getattr(router, "routed_scaling_factor", 1.0) * self.output_scale,
            getattr(self._gate, "out_dtype", None) or weight.dtype,
        )  # fmt: skip

    def _logits(self, stock: Callable[[Tensor], Any], x: Tensor) -> Any:
        if torch.compiler.is_compiling() or not (ours := self._now()).has_kernel_for(x):
            return stock(x)
        return (ours.logits(x), None) if self._gate.return_bias else ours.logits(x)

    def _choose(
        self, stock: object, x: Tensor, logits: Tensor, *_: object, **__: object
    ) -> Choices:
        padding = get_moe_padding_mask(len(logits)) if self._router.masks_padding else None
        return self._now().choose(logits.contiguous(), padding)


def _is_vllms(value: object, names: tuple[str, ...]) -> bool:
    return type(value).__name__ in names and type(value).__module__.startswith("vllm.")
