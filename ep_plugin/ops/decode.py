"""The op over csrc/decode: all of a layer's experts, for a few tokens."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from ep_plugin.abi import ENCODINGS, PACK_BYTES
from ep_plugin.ops import extension
from ep_plugin.ops.library import address, kernel_op, stream_of
from ep_plugin.ops.stamps import native_routing, native_span
from ep_plugin.ops.wgmma import kernel_of, native_experts, variant


@kernel_op("out", "counters")
def decode_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    matrices: list[Tensor],
    scales: list[Tensor | None],
    format: str,
    swiglu_limit: float | None,
    units: int,
    on_hopper: bool,
    out: Tensor,
    counters: Tensor | None,
    place: Sequence[int],
    route: int,
) -> None:
    """Writes out [T, hidden], and takes the whole span. `matrices` are gate, up and down, and then
    those of a shared expert if there is one, which only the kernels `on_hopper` take."""
    native, (tokens, topk), hidden = extension.load(), ids.shape, x.shape[1]
    dtype, _ = variant(format, scales[0])
    if address("x", x, dtype, tokens, hidden) % PACK_BYTES:
        x = x.clone()
    routed, shared = native_experts(matrices, scales, format, format, hidden)
    # Hopper's kernels keep a row for each token in each expert that has one.
    rows = [
        min(len(gate), ids.numel()) * tokens if on_hopper else ids.numel() for gate in matrices[::3]
    ]
    middles = [x.new_empty((n, gate.shape[1])) for n, gate in zip(rows, matrices[::3], strict=True)]
    arguments = native.DecodeArgs(
        routed=routed,
        shared=shared,
        routed_middle=middles[0].data_ptr(),
        shared_middle=middles[-1].data_ptr(),
        routing=native_routing(ids, expert_map, len(matrices[0])),
        weights=address("weights", weights, torch.float32, tokens, topk),
        x=x.data_ptr(),
        out=address("out", out, dtype, tokens, hidden),
        tokens=tokens,
        hidden=hidden,
        limit=inf if swiglu_limit is None else swiglu_limit,
        span=native_span(counters, place),
        route=route,
        units=units,
    )
    kernel = kernel_of(format, scales[0])
    if on_hopper:
        native.decode_experts(arguments, kernel, stream_of(x))
    else:
        fnuz = matrices[0].dtype == torch.float8_e4m3fnuz
        encoding = ENCODINGS.index("float8_e4m3fnuz" if fnuz else "float8_e4m3fn")
        native.matvec_experts(arguments, kernel, encoding, stream_of(x))
