"""A format and a back end that the package does not know, added through its two registries."""

import pytest
import torch
from support import oracle, scrapes
from support.profiles import TILES, entry, profile, tiled

from ep_plugin import ExpertMatrix, formats, fused_moe, last_route, mul_mat_id
from ep_plugin.errors import LoadError
from ep_plugin.experts import backends
from ep_plugin.experts.swiglu import Experts
from ep_plugin.layer import RoutedLayer
from ep_plugin.metrics import directory
from ep_plugin.metrics.exporter import Exporter
from ep_plugin.metrics.routes import MAX_ROUTES, ROUTES, Route
from ep_plugin.ops.device import Device
from ep_plugin.ops.timers import Timers
from ep_plugin.runtime.profiles.validation import find_flaws
from ep_plugin.runtime.self_check import self_check
from ep_plugin.transports.base import Shape
from ep_plugin.transports.local import LocalTransport
from ep_plugin.tuning import Key

EXPERTS, HIDDEN, INNER, TOPK, GROUP = 4, 128, 64, 2, 64
FP32 = torch.float32


class Int8(formats.WeightFormat):
    """Signed bytes, with a scale for each 64 columns."""

    name, dtypes = "toy_int8", ("int8",)
    block, scales_dtype = (1, GROUP), "float32"

    def dequantize(self, data, scales, rows, cols):
        return data * scales.repeat_interleave(GROUP, 1)

    def tile_flaws(self, tile):
        if tile.depth != GROUP:
            yield "depth", f"is {tile.depth}, and a toy needs {GROUP}"


class EveryExpert(backends.Backend):
    """Multiplies every token by every expert, and does its own sum over the slots."""

    name, routes = "toy", (Route("toy", "few_tokens"),)
    formats = frozenset({"toy_int8"})
    factor = 1

    def why_not(self, problem, batch):
        return "it takes at most 8 tokens" if batch.tokens > 8 else None

    def run(self, experts, chunk, batch):
        chunk.out.zero_()
        for expert in range(experts.gate.num_experts):
            gate, up, down = (
                m.dequantize(expert) for m in (experts.gate, experts.up, experts.down)
            )
            result = torch.nn.functional.silu(chunk.x @ gate.T) * (chunk.x @ up.T) @ down.T
            chosen = chunk.ids == expert
            weight = chunk.weights.where(chosen, 0).sum(1, keepdim=True)
            chunk.out.add_((result * weight).where(chosen.any(1, True), 0), alpha=self.factor)


@pytest.fixture(autouse=True)
def toy():
    """Registers both, and gives the back end."""
    known, backend = (ROUTES[:], backends.BACKENDS[:]), EveryExpert()
    formats.register(Int8())
    backends.register(backend)
    yield backend
    del formats.FORMATS["toy_int8"]
    ROUTES[:], backends.BACKENDS[:] = known


def random_layer():
    """The matrices, and dense ones with the same values for the oracle."""
    matrices, plain, random = [], [], oracle.generator(0)
    for rows, cols in ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)):
        data = torch.randint(-127, 128, (EXPERTS, rows, cols), generator=random, dtype=torch.int8)
        scales = 2.0 ** -torch.randint(9, 12, (EXPERTS, rows, cols // GROUP), generator=random)
        matrices.append(ExpertMatrix(data, "toy_int8", scales))
        plain.append(ExpertMatrix(data * scales[..., torch.arange(cols) // GROUP]))
    return matrices, plain


def local():
    return LocalTransport(Shape(HIDDEN, TOPK, EXPERTS, 16, FP32))


@pytest.mark.parametrize(
    ("tokens", "route"), [(8, ("toy", "few_tokens")), (9, ("reference", "cpu"))]
)
def test_fused_moe_matches_float64(tokens, route):
    matrices, plain = random_layer()
    x, weights, ids = oracle.random_batch(tokens, HIDDEN, EXPERTS, TOPK, FP32)
    ids[0], ids[1, 0] = -1, ids[1, 1]
    got = fused_moe(x, *matrices, weights, ids)
    assert last_route() == route
    oracle.assert_rows_close(got, oracle.moe(x, *plain, weights, ids), FP32)


def test_mul_mat_id_runs_on_the_reference():
    (gate, *_), (plain, *_) = random_layer()
    x, _, ids = oracle.random_batch(3, HIDDEN, EXPERTS, TOPK, FP32)
    wanted = torch.einsum("tkrc,tc->tkr", oracle.dense(plain)[ids], x.double())
    oracle.assert_rows_close(mul_mat_id(gate, x, ids), wanted, FP32)
    assert last_route() == ("reference", "cpu")


def test_the_formats_scales_are_checked():
    with pytest.raises(ValueError, match=r"float32 \[1, 2, 2\] on cpu, one for each 64 columns"):
        ExpertMatrix(torch.zeros((1, 2, 128), dtype=torch.int8), "toy_int8")


def test_the_self_check_judges_the_back_end(toy):
    experts = Experts(*random_layer()[0])
    self_check(3, experts, local(), None)
    toy.factor = 2
    with pytest.raises(LoadError, match="the experts' result for row 0 is off by 100%"):
        self_check(3, experts, local(), None)


def test_its_route_reaches_the_metrics_page(tmp_path, monkeypatch):
    monkeypatch.setenv(directory.VARIABLE, str(tmp_path))
    experts, timers = Experts(*random_layer()[0]), Timers(torch.device("cpu"))
    layer, exporter = RoutedLayer(3, local(), timers), Exporter(scrapes.describe(), timers.read)
    for tokens in (2, 8, 9):
        layer(experts, *oracle.random_batch(tokens, HIDDEN, EXPERTS, TOPK, FP32), tokens)
    exporter.refresh()
    counts = scrapes.totals(scrapes.samples(), "expert_routes_total", "route")
    assert counts == {"toy": 2, "reference": 1}


def test_a_profile_is_held_to_the_formats_limits():
    key = Key("cpu", "local", 1, 1, HIDDEN, TOPK, EXPERTS, "bf16", "ll", 16)
    tuned = profile(entry(key, tiled(EXPERTS, INNER, "toy_int8", (1, 8, TILES))))
    assert [flaw for _, flaw in find_flaws(tuned)] == ["is 128, and a toy needs 64"] * 2


def test_a_gpu_that_no_back_end_serves_gives_every_reason():
    matrices, _ = random_layer()
    for matrix in matrices:
        matrix.device_info = Device("", "sm_90")
    x, weights, ids = oracle.random_batch(9, HIDDEN, EXPERTS, TOPK, FP32)
    with pytest.raises(
        ValueError, match=r"no back end takes .* toy_int8 weights on sm_90"
    ) as error:
        fused_moe(x, *matrices, weights, ids)
    assert all(f"{backend.name}: it " in str(error.value) for backend in backends.BACKENDS)
    assert "toy: it takes at most 8 tokens; reference: it is only for the CPU" in str(error.value)


def test_a_back_end_that_cannot_be_added_changes_nothing():
    before, another = (ROUTES[:], backends.BACKENDS[:]), EveryExpert()
    with pytest.raises(ValueError, match="named 'toy' already"):
        backends.register(another)
    another.name, another.routes = "many", [Route("many", str(n)) for n in range(MAX_ROUTES)]
    with pytest.raises(ValueError, match=f"the counters hold {MAX_ROUTES} routes"):
        backends.register(another)
    assert before == (ROUTES, backends.BACKENDS)
