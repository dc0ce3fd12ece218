"""Times fused_moe on GGUF weights on one GPU, and prints Markdown tables: beside vllm-gguf-plugin
and the memory floor, and then `grouped` against `per_pair`. replay.py has the method."""

import statistics
from collections.abc import Sequence
from unittest.mock import patch

import torch
from replay import Batch, Layer, Model, checked_error, microseconds, start_table
from torch import Tensor

from ep_plugin import ExpertMatrix, fused_moe, reference
from ep_plugin.experts import routes
from ep_plugin.experts.gguf import FORMATS
from ep_plugin.metrics.routes import Route

WIDTHS = (1, 2, 4, 8, 9, 16)
TOKENS = (*WIDTHS, 64, 256, 1024)
V2_LITE, R1 = Model("V2-Lite", 64, 64, 2048, 1408, 6), Model("R1", 256, 256, 7168, 2048, 8)
COPIES = {V2_LITE: 4, R1: 2}
MAX_TOKENS = {V2_LITE: 1024, R1: 64}
MAX_ERROR, PEER_MAX_ERROR = 0.02, 0.1  # relative L2; Q8_1 activations alone cost about 0.013

# At this, R1's routing repeats experts as lucebox measured in a real model: 1.6x among 8 tokens.
CORRELATION = 0.45

# Where a block has its FP16 factors, and values for them that make the weights about 1.
FACTORS = {
    "q4_0": (0, [1 / 4.6]),
    "q8_0": (0, [1 / 74]),
    "q4_k": (0, [1 / 260, 7.5 / 260]),
    "q5_k": (0, [1 / 530, 15.5 / 530]),
    "q6_k": (208, [1 / 1370]),
}


class Weights:
    """Random experts. V2-Lite's down rows are no whole K-quant blocks, and are Q8_0 instead."""

    def __init__(self, model: Model, format: str) -> None:
        self.formats = (format, "q8_0" if model.inner % FORMATS[format].block else format)
        self.w13 = _random(self.formats[0], model.num_local, 2 * model.inner, model.hidden)
        self.w2 = _random(self.formats[1], model.num_local, model.hidden, model.inner)
        self.gate, self.up = (ExpertMatrix(half, format) for half in self.w13.chunk(2, 1))
        self.down = ExpertMatrix(self.w2, self.formats[1])
        self.expert_bytes = self.w13[0].nbytes + self.w2[0].nbytes

    def ours(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return fused_moe(x, self.gate, self.up, self.down, weights, ids)

    def on_route(self, route: Route) -> Layer:
        def layer(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
            with patch.object(routes, "choose_route", return_value=route):
                return self.ours(x, weights, ids)

        return layer

    def peer(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        from gguf import GGMLQuantizationType
        from vllm_gguf_plugin import ops
        from vllm_gguf_plugin.quantization.fused_moe import _fused_moe_gguf

        if not ops._CUDA_ENABLED:
            raise SystemExit("vllm-gguf-plugin has no extension here, and would use its slow path")
        types = [int(GGMLQuantizationType[format.upper()]) for format in self.formats]
        out: Tensor = _fused_moe_gguf(x, self.w13, self.w2, weights, ids, *types, "silu")
        return out

    def exact(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return reference.fused_moe(x.float(), self.gate, self.up, self.down, weights, ids)


def _random(format: str, experts: int, rows: int, cols: int) -> Tensor:
    block, block_bytes, _ = FORMATS[format]
    data = torch.randint(256, (experts, rows, cols // block, block_bytes), dtype=torch.uint8)
    offset, factors = FACTORS[format]
    halves = (torch.tensor(factors) * cols**-0.5).half().view(torch.uint8)
    data[..., offset : offset + len(halves)] = halves
    return data.flatten(2)


def experts_touched(batches: Sequence[Batch]) -> float:
    return statistics.mean(len(ids.unique()) for _, _, ids in batches)


def copy_bytes_per_us() -> float:
    source = torch.randn(1 << 28)
    copy: Layer = lambda x, *_: torch.neg(x)  # noqa: E731
    return 2 * source.nbytes / microseconds([[copy]], [(source, source, source)] * 4)[0]


def print_rows(
    label: str, rows: dict[str, list[float]], errors: Sequence[float], width: int
) -> None:
    for i, (name, values) in enumerate(rows.items()):
        cells = [f"{value:.1f}" for value in values] + [""] * (width - len(values))
        error = f"{errors[i]:.4f}" if i < len(errors) else ""
        print(f"| {'' if i else label} | {name} | {' | '.join(cells)} | {error} |", flush=True)


def against_the_peer(model: Model, format: str, bytes_per_us: float) -> None:
    copies = [Weights(model, format) for _ in range(COPIES[model])]
    kernels = [[w.ours for w in copies], [w.peer for w in copies]]
    rows: dict[str, list[float]] = {"ep-plugin": [], "vllm-gguf-plugin": [], "floor": []}
    worst = [0.0, 0.0]
    for tokens in (count for count in TOKENS if count <= MAX_TOKENS[model]):
        batches = model.batches(tokens)
        wanted = copies[0].exact(*batches[0])
        for i, (name, limit) in enumerate(zip(rows, (MAX_ERROR, PEER_MAX_ERROR), strict=False)):
            what = f"{name} for {model.name}, {format}, {tokens} tokens"
            worst[i] = max(worst[i], checked_error(what, kernels[i][0](*batches[0]), wanted, limit))
        floor = experts_touched(batches) * copies[0].expert_bytes / bytes_per_us
        for row, us in zip(rows.values(), [*microseconds(kernels, batches), floor], strict=True):
            row.append(us)
    print_rows(f"{model.name}, {format.upper()}", rows, worst, len(TOKENS))


def grouped_against_per_pair(model: Model, format: str) -> None:
    copies = [Weights(model, format) for _ in range(COPIES[model])]
    both = (Route("grouped", "default"), Route("per_pair", "opted_out"))
    kernels = [[w.on_route(route) for w in copies] for route in both]
    for routing, correlation in (("uniform", 0), ("correlated", CORRELATION)):
        rows: dict[str, list[float]] = {
            "grouped": [],
            "per_pair": [],
            "pairs per touched expert": [],
        }
        worst = [0.0, 0.0]
        for tokens in WIDTHS[1:]:
            batches = model.batches(tokens, correlation)
            wanted = copies[0].exact(*batches[0])
            for i, route in enumerate(both):
                got = kernels[i][0](*batches[0])
                worst[i] = max(worst[i], checked_error(route.name, got, wanted, MAX_ERROR))
            repeats = tokens * model.topk / experts_touched(batches)
            for row, value in zip(
                rows.values(), [*microseconds(kernels, batches), repeats], strict=True
            ):
                row.append(value)
        print_rows(f"{model.name}, {format.upper()}, {routing}", rows, worst, len(WIDTHS) - 1)


def main() -> None:
    start_table(TOKENS)
    with torch.device("cuda"), torch.no_grad():
        bytes_per_us = copy_bytes_per_us()
        for model in COPIES:
            for format in FACTORS:
                against_the_peer(model, format, bytes_per_us)
        rate = f"{bytes_per_us / 1e6:.2f} TB/s"
        print(f"\nThe floor is the touched experts' bytes at a copy's {rate}.")
        start_table(WIDTHS[1:])
        for model in COPIES:
            for format in ("q4_k", "q8_0"):
                grouped_against_per_pair(model, format)


if __name__ == "__main__":
    main()
