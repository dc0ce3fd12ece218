"""Times fused_moe beside vLLM's TritonExperts on one GPU, and prints a Markdown table.
replay.py has the method. The two get the same tensors, and are first checked against FP32."""

import dataclasses

import torch
import torch.nn.functional as F
from replay import Layer, Model, checked_error, microseconds, start_table
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.v1.worker.workspace import init_workspace_manager

from ep_plugin import ExpertMatrix, fused_moe

TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
COPIES = 4
MAX_ERROR = {"dense": 0.01, "fp8_block": 0.06}  # relative L2; FP8 activations alone cost about 0.04
MODELS = (Model("R1, EP16", 16, 256, 7168, 2048, 8), Model("V2-Lite", 64, 64, 2048, 1408, 6))


class Weights:
    """Random experts, and the three ways of running them."""

    def __init__(self, model: Model, format: str) -> None:
        self.model, self.format = model, format
        ids = torch.arange(model.num_experts, dtype=torch.int32)
        whole = model.num_local == model.num_experts
        self.expert_map = None if whole else ids.masked_fill(ids >= model.num_local, -1)
        self.w13, self.s13 = self._random(2 * model.inner, model.hidden)
        self.w2, self.s2 = self._random(model.hidden, model.inner)

    def _random(self, rows: int, cols: int) -> tuple[Tensor, Tensor | None]:
        data = torch.randn(self.model.num_local, rows, cols, dtype=torch.bfloat16)
        if self.format == "dense":
            return data.mul_(cols**-0.5), None
        scales = (1 + torch.rand(len(data), rows // 128, cols // 128)) * cols**-0.5 / 96
        return data.mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn), scales

    def ours(self) -> Layer:
        scales = (None, None) if self.s13 is None else self.s13.chunk(2, 1)
        halves = zip(self.w13.chunk(2, 1), scales, strict=True)
        gate, up = (ExpertMatrix(data, self.format, scale) for data, scale in halves)
        down = ExpertMatrix(self.w2, self.format, self.s2)
        return lambda x, w, ids: fused_moe(x, gate, up, down, w, ids, expert_map=self.expert_map)

    def vllm(self) -> Layer:
        """What vLLM's server runs: the modular kernel around TritonExperts."""
        model, ranks = self.model, self.model.num_experts // self.model.num_local
        parallel = moe_config.FusedMoEParallelConfig.make_no_parallel()
        config = moe_config.FusedMoEConfig(
            num_experts=model.num_experts, num_logical_experts=model.num_experts,
            num_local_experts=model.num_local, experts_per_token=model.topk,
            hidden_dim=model.hidden, intermediate_size=model.inner, activation=MoEActivation.SILU,
            device="cuda", in_dtype=torch.bfloat16, max_num_tokens=max(TOKENS),
            routing_method=moe_config.RoutingMethodType.DeepSeekV3,
            moe_parallel_config=dataclasses.replace(parallel, ep_size=ranks, use_ep=ranks > 1),
        )  # fmt: skip
        quant = moe_config.FUSED_MOE_UNQUANTIZED_CONFIG
        if self.s13 is not None:
            quant = moe_config.fp8_w8a8_moe_quant_config(self.s13, self.s2, block_shape=[128, 128])
        kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), TritonExperts(config, quant))
        rest = (MoEActivation.SILU, model.num_experts, self.expert_map, False)
        return lambda x, w, ids: kernel.apply(x, self.w13, self.w2, w, ids, *rest)

    def exact(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        def dense(data: Tensor, scales: Tensor | None, expert: int) -> Tensor:
            if scales is None:
                return data[expert].float()
            return data[expert].float() * torch.kron(scales[expert], torch.ones(128, 128))

        out = torch.zeros(x.shape)
        for expert in ids[ids < self.model.num_local].unique().tolist():
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            gate, up = (x[tokens].float() @ dense(self.w13, self.s13, expert).T).chunk(2, 1)
            result = (F.silu(gate) * up) @ dense(self.w2, self.s2, expert).T
            out.index_add_(0, tokens, result * weights[tokens, slots, None])
        return out


def measure(model: Model, format: str) -> None:
    copies = [Weights(model, format) for _ in range(COPIES)]
    kernels = {"ep-plugin": [w.ours() for w in copies], "vLLM": [w.vllm() for w in copies]}
    cells, worst = {}, dict.fromkeys(kernels, 0.0)
    for tokens in reversed(TOKENS):  # largest first, or vLLM's workspace would grow under a graph
        batches = model.batches(tokens)
        sample = next(batch for batch in batches if (batch[2] < model.num_local).any())
        wanted = copies[0].exact(*sample)
        for name, layers in kernels.items():
            what = f"{name} for {model.name}, {format}, {tokens} tokens"
            error = checked_error(what, layers[0](*sample), wanted, MAX_ERROR[format])
            worst[name] = max(worst[name], error)
        cells[tokens] = microseconds(list(kernels.values()), batches)

    label = f"{model.name}, {'BF16' if format == 'dense' else 'FP8'}"
    for i, name in enumerate(kernels):
        times = " | ".join(f"{cells[tokens][i]:.1f}" for tokens in TOKENS)
        print(f"| {label} | {name} | {times} | {worst[name]:.4f} |")
    ratios = " | ".join(f"{cells[tokens][0] / cells[tokens][1]:.2f}" for tokens in TOKENS)
    print(f"| | ratio | {ratios} | |", flush=True)


def main() -> None:
    start_table(TOKENS)
    with set_current_vllm_config(VllmConfig()), torch.device("cuda"), torch.no_grad():
        init_workspace_manager(torch.device("cuda:0"))
        for model in MODELS:
            for format in MAX_ERROR:
                measure(model, format)


if __name__ == "__main__":
    main()
