"""The report's kernel checks pass on right kernels, reach every tile, and catch wrong ones."""

import pytest
import torch
from support import harness

from ep_plugin.errors import InputError, RunError
from ep_plugin.experts import router
from ep_plugin.experts.backends import tiled
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops import extension, stamps
from ep_plugin.ops.device import Device
from ep_plugin.tools.report import kernels as checks
from ep_plugin.tools.report import layers
from ep_plugin.tools.report.work import Context

CPU = Context(None, frozenset())


@pytest.fixture
def simulated(simt, monkeypatch):
    monkeypatch.setattr(extension, "_module", harness.load(simt(64)))
    monkeypatch.setattr(router, "describe", harness.describe)
    monkeypatch.setattr(checks, "HIDDEN", 256)
    monkeypatch.setattr(checks, "TOKENS", (1, 2, 20))


def spoil(monkeypatch, owner, name, place):
    """After the real call, one value of the argument at `place` is wrong."""
    real = getattr(owner, name)

    def spoilt(*arguments):
        real(*arguments)
        target = arguments[place]
        (target[0] if isinstance(target, list) else target).view(torch.uint8).view(-1)[3] ^= 0x40

    monkeypatch.setattr(owner, name, spoilt)


@pytest.mark.parametrize(
    ("step", "case", "owner", "name", "place"),
    [
        ("pairs", "sort", checks, "group_pairs", 5),
        ("pairs", "sum", checks, "sum_pairs", 2),
        ("wires", "fp8", checks.wire, "quantize_wire", 1),
        ("wires", "fp4", checks.wire, "dequantize_wire", 3),
        ("router", "v2-lite", router.ops, "gate_logits", 2),
        ("router", "r1", router.ops, "choose_experts", 8),
        ("screens", "around the engine's experts", checks.screen, "launch", 3),
    ],
)
def test_a_check_passes_and_then_finds_one_wrong_value(
    simulated, monkeypatch, step, case, owner, name, place
):
    if step == "screens" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is used only where there is no GPU")
    check = getattr(checks, step)(CPU)[case]
    assert check().status == "passed"
    spoil(monkeypatch, owner, name, place)
    with pytest.raises(RunError):
        check()


def test_a_clock_of_another_rate_and_a_lost_count_are_found(simulated, monkeypatch):
    cases = checks.timers(CPU)
    assert [check().status for check in cases.values()] == ["passed"] * 2
    monkeypatch.setattr(stamps, "clock_hz", lambda _, real=stamps.clock_hz: 4 * real(_))
    monkeypatch.setattr(stamps, "count_layer", lambda *_: None)
    for check in cases.values():
        with pytest.raises(RunError):
            check()


@pytest.fixture
def as_gpu(simulated, monkeypatch):
    def become(arch):
        for module in ("ep_plugin.experts.matrix", layers.__name__):
            monkeypatch.setattr(f"{module}.describe", lambda _: Device("", arch, 4))

    return become


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1100"])
@pytest.mark.parametrize("word", ["bf16", "mxfp4", "mxfp4_fp8", "q4_k"])
def test_every_size_of_batch_has_a_case_with_its_kernels(as_gpu, arch, word):
    as_gpu(arch)
    cases = layers.cases(CPU, word)
    experts = layers._make(word, torch.bfloat16, torch.device("cpu"), layers._model(256), 2)
    for tokens in range(1, 4000, 3):
        batch = layers.Batch(tokens, layers.TOPK, layers.EXPERTS, tokens % 2 == 0)
        backend, _ = experts.choose(batch, torch.bfloat16)
        tiles = f" {tiled.tiles_for(experts, batch, torch.bfloat16)}" * (backend is tiled.TILED)
        assert f"{backend.name}{tiles}" in cases
    assert ("q8_grouped" in cases) == (word == "q4_k")


def test_a_format_that_the_gpu_lacks_is_skipped(as_gpu):
    as_gpu("gfx1100")
    with pytest.raises(InputError, match="FP8 needs gfx942"):
        layers.cases(CPU, "fp8")


def test_a_layer_passes_and_then_one_wrong_row_is_found(as_gpu, monkeypatch):
    as_gpu("gfx942")
    for name, value in (("HIDDEN", 256), ("EXPERTS", 4), ("MAX_TOKENS", 3)):
        monkeypatch.setattr(layers, name, value)
    check = layers.cases(CPU, "q8_0", inners=(32,))["q8_grouped"]
    assert check().status == "passed"

    def run(self, x, weights, ids, out, *rest, real=Experts.run):
        real(self, x, weights, ids, out, *rest)
        out[0] *= 1.2

    monkeypatch.setattr(Experts, "run", run)
    with pytest.raises(RunError, match=r"1 of \d+ rows are wrong. Row 0 is off by 0.[12]"):
        check()
