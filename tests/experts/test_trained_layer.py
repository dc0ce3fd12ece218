"""A trained model's layer against float64. Unlike random ones, its activations have outliers of
ten times their mean size, its experts are unevenly loaded, and one result is over 10,000."""

import os
from functools import cache

import pytest
import torch
from support import kernels, oracle, trained_layer, wire_error

from ep_plugin import ExpertMatrix, fused_moe, last_route
from ep_plugin.experts.backends import tiled
from ep_plugin.ops.wire import encoding_of
from ep_plugin.reference import round_to

pytestmark = pytest.mark.slow

KINDS = {"bf16": torch.bfloat16, "fp8": "fp8", "mxfp4": "mxfp4", "q8_0": "q8_0"}
TOKENS = (1, 16, trained_layer.TOKENS)
gpu = pytest.mark.gpu


@pytest.fixture(scope="module")
def layer(made_once):
    path = os.environ.get(trained_layer.VARIABLE)
    if not path:
        pytest.importorskip("transformers")
        folder = made_once("trained-layer", lambda to: trained_layer.extract(to / "layer.pt"))
        path = folder / "layer.pt"
    return torch.load(path)


@pytest.fixture(scope="module")
def check(layer):
    """check(format, device) compares each batch, and returns the names of the routes that ran."""

    @cache
    def prepared(kind, device):
        matrices = [trained_layer.quantized(data, kind, device) for data in layer["matrices"]]
        routing = (layer["weights"], layer["ids"], layer["expert_map"])
        return matrices, oracle.moe(layer["x"], *matrices, *routing)

    def check(format, device):
        matrices, wanted = prepared(KINDS[format], device)
        assert wanted[0].abs().max() > 10_000  # so the format still holds the real weights
        expert_map, names = layer["expert_map"].to(device), set()
        for tokens in TOKENS:
            x, weights, ids = (layer[name][:tokens].to(device) for name in ("x", "weights", "ids"))
            got = fused_moe(x, *matrices, weights, ids, expert_map=expert_map)
            oracle.assert_rows_close(got, wanted[:tokens], KINDS[format])
            names.add(last_route().name)
        return names

    return check


@pytest.mark.parametrize("format", KINDS)
def test_the_reference(check, format):
    assert check(format, "cpu") == {"reference"}


@pytest.mark.parametrize(("wire", "error"), [("fp8", 0.03), ("fp4", 0.18)])
def test_the_error_that_a_wire_adds(layer, wire, error):
    """If it changes, measure docs/data/wire-error.csv again. That has a little less, as there all
    of a token's experts count."""
    matrices = [ExpertMatrix(data.float()) for data in layer["matrices"]]
    exact, rounded = (
        fused_moe(x, *matrices, layer["weights"], layer["ids"], expert_map=layer["expert_map"])
        for x in (layer["x"].float(), round_to(layer["x"], encoding_of(wire)))
    )
    assert wire_error.row_errors(rounded, exact).nanmedian().item() == pytest.approx(error, rel=0.1)


@gpu
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
@pytest.mark.usefixtures("hopper")
def test_the_default_route_on_hopper(check, format):
    assert check(format, "cuda") == {"decode", "wgmma"}


@gpu
@pytest.mark.usefixtures("hopper")
def test_the_default_gguf_routes_on_hopper(check):
    assert check("q8_0", "cuda") == {"per_pair", "grouped", "wgmma"}


@gpu
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_the_portable_route(check, format, request, monkeypatch):
    monkeypatch.setattr(tiled, "HOPPER", tiled.PORTABLE)
    assert check(format, kernels.use(request, monkeypatch, "gpu", "triton")) == {"tiled"}


@gpu
@pytest.mark.parametrize(
    ("family", "route"),
    [("grouped", "grouped"), ("per_pair", "per_pair"), ("mma", "tiled"), ("triton", "tiled")],
)
def test_each_gguf_route(check, family, route, request, monkeypatch):
    assert check("q8_0", kernels.use(request, monkeypatch, "gpu", family)) == {route}
