"""Makes the expert functions run one family of GPU kernels, on the GPU or on the CPU."""

import pytest
import torch

from ep_plugin.experts import backends
from ep_plugin.experts.backends import decode, q8, tiled
from ep_plugin.metrics.routes import Route
from ep_plugin.ops import extension, pairs
from ep_plugin.ops.device import describe
from support import harness

_CHOICES = {
    "decode": (decode.DECODE, *decode.Decode.routes),
    "matvec": (decode.MATVEC, *decode.Matvec.routes),
    "grouped": (q8.GROUPED, Route("grouped", "default")),
    "per_pair": (q8.PER_PAIR, Route("per_pair", "opted_out")),
    "mma": (q8.MMA, Route("tiled", "large_batch")),
    "triton": (tiled.TILED, Route("tiled", "format")),
}


def use(request, monkeypatch, place, kernels=None):
    """`place` is cpu, gpu, wave32 or wave64. Returns the device for the tensors.

    In the SIMT harness Triton's kernels are interpreted, which is wrong for BF16 and for FP8.
    """
    if kernels:
        monkeypatch.setattr(backends, "choose", lambda *_: _CHOICES[kernels])
    if place == "gpu":
        if kernels == "mma" and not describe(torch.device("cuda")).has_int8_mma:
            pytest.skip("the integer matrix cores need sm_80 or later")
        return "cuda"
    if place != "cpu":
        if kernels == "triton":
            _interpret(monkeypatch)
        module = harness.load(request.getfixturevalue("simt")(int(place[4:])))
        module.seed(1)
        monkeypatch.setattr(extension, "_module", module)
        monkeypatch.setattr("ep_plugin.experts.matrix.describe", harness.describe)
    return "cpu"


def _interpret(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is used only where there is no GPU")
    group_pairs = pairs.group_pairs

    def in_a_fixed_order(*arguments):
        """The interpreter multiplies with NumPy, whose rounding depends on a row's place."""
        extension.load().seed(1)
        group_pairs(*arguments)

    monkeypatch.setattr(pairs, "group_pairs", in_a_fixed_order)
