"""Stands for AITER under vLLM's own AITER experts: it shuffles weights, and insists on that."""

import sys
from contextlib import contextmanager
from unittest import mock

import torch

from ep_plugin import ExpertMatrix
from support import oracle

_FORMATS = {0: "dense", 3: "mxfp4", 5: "fp8_block"}  # by aiter.QuantType


def _shuffle(weights, **_):
    return weights.view(torch.uint8).flip(1).view(weights.dtype)


def _fused_moe(x, w13, w2, weights, ids, expert_mask, quant_method, w1_scale, w2_scale, **_):
    assert w13.is_shuffled and w2.is_shuffled
    format, matrices = _FORMATS[quant_method], []
    for data, scales, parts in ((w13, w1_scale, 2), (w2, w2_scale, 1)):
        data = _shuffle(data)
        if format == "mxfp4":
            data, scales = data.view(torch.uint8), scales.view(*data.shape[:2], -1)
        halves = [None] * parts if scales is None else scales.chunk(parts, 1)
        both = zip(data.chunk(parts, 1), halves, strict=True)
        matrices += [ExpertMatrix(half, format, scale) for half, scale in both]
    assert expert_mask.dtype == torch.int32 and set(expert_mask.tolist()) == {0, 1}
    assert expert_mask[-1] == 0
    places = torch.where(expert_mask == 1, expert_mask.cumsum(0) - 1, -1)[:-1]
    return oracle.moe(x, *matrices, weights, ids, places).to(x)


@contextmanager
def installed():
    from vllm import _aiter_ops

    package = mock.MagicMock()
    package.shuffle_weight, package.shuffle_scale = _shuffle, lambda scales, *_: scales
    names = ["", ".ops", ".ops.shuffle", ".ops.flydsl", ".ops.flydsl.moe_common"]
    modules = {f"aiter{name}": package for name in names}
    sys.modules.update(modules)
    try:
        with (
            mock.patch.object(_aiter_ops, "is_aiter_found_and_supported", lambda: True),
            mock.patch.object(_aiter_ops.rocm_aiter_ops, "fused_moe", _fused_moe),
        ):
            yield
    finally:
        for name in modules:
            del sys.modules[name]
