"""`ep-plugin bench experts`."""

import json

import pytest
import torch
from support.commands import run
from typer.testing import CliRunner

from ep_plugin.cli.app import app
from ep_plugin.errors import InputError, RunError
from ep_plugin.experts import timing
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.formats import gguf_formats
from ep_plugin.ops.device import describe
from ep_plugin.tools.bench.experts import points, weights
from ep_plugin.tools.bench.experts.batches import as_layer, draw
from ep_plugin.tools.bench.experts.exact import Exact
from ep_plugin.tools.bench.experts.floor import Rates
from ep_plugin.tools.bench.experts.report import ExpertsRequest
from ep_plugin.tools.bench.experts.weights import Share
from ep_plugin.tools.workloads import formats
from ep_plugin.tools.workloads.models import PRESETS, Model, find_model
from ep_plugin.tools.workloads.workload import Workload

CPU = torch.device("cpu")
SMALL = Model("small", 256, 8, 2, 128)
COMMAND = ("bench", "experts")


@pytest.fixture
def small(tmp_path):
    config = dict(
        hidden_size=256, n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=128
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    return f"--model={tmp_path}"


def rows_of(*args, **variables):
    outcome = run(*COMMAND, "--json", *args, **variables)
    assert outcome.status == 0, outcome.stderr
    return {(row["format"], row["tokens"]): row for row in outcome.document["rows"]}


def test_a_point_depends_on_its_seed_and_tokens_alone(small):
    on_cpu = (small, "--device=cpu", "--ranks=2", "--rounds=4")
    rows = rows_of(*on_cpu, "--tokens=1,33,5", f"--format={','.join(formats.FORMATS)}")
    assert list(rows) == [(format, n) for format in formats.FORMATS for n in (1, 33, 5)]
    for (_, tokens), row in rows.items():
        assert row["received"] == (Workload(SMALL).ids(0, tokens) < 4).sum()
        assert (row["route"], row["peers"], row["floor"]) == ("reference", {}, None)
        assert (row["error"] > 0) == (row["received"] > 0)
        (samples,) = row["experts"]["samples_us"]
        assert len(samples) == 4 and row["experts"]["mean_us"] == pytest.approx(sum(samples) / 4)
        assert row["noisy"] == (row["experts"]["mean_us"] > 1.5 * min(samples))

    alone = rows_of(*on_cpu, "--tokens=5", "--format=q4_k")["q4_k", 5]
    for field in ("routing_digest", "received", "error"):
        assert alone[field] == rows["q4_k", 5][field]
    other = rows_of(*on_cpu, "--tokens=5", "--seed=1")["bf16", 5]
    assert other["routing_digest"] != alone["routing_digest"]


def test_the_human_line_leads_with_the_mean():
    outcome = run(*COMMAND, "--device=cpu", "--ranks=16", "--routing=correlated")
    assert outcome.status == 0, outcome.stderr
    title, line = outcome.stdout.splitlines()
    assert title.startswith("v2-lite, 4 of 64 experts (cpu), eager, correlated routing")
    assert line.startswith("     4 tokens, bf16: ") and " us (min " in line


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["--format=bf16,int3"], "--format 'int3' is unknown. Use one of bf16, fp8"),
        (["--tokens=4,0"], "--tokens 0 has nothing to time"),
        (["--peers"], "--peers needs a GPU"),
        (["--mode=graph"], "--mode graph needs a GPU"),
        (["--routes"], "--routes compares the routes of GGUF weights"),
        (["--routes", "--format=q8_0"], "--routes needs a GPU"),
        (["--routing=zigzag"], "--routing zigzag is neither"),
    ],
)
def test_bad_input(args, text):
    error = CliRunner().invoke(app, [*COMMAND, "--device=cpu", *args]).exception
    assert isinstance(error, InputError) and text in str(error)


def test_too_many_tokens(small):
    outcome = run(*COMMAND, small, "--device=cpu", "--tokens=99999999999", "--json")
    assert "Give fewer tokens" in outcome.error(2)


def test_shares_that_cannot_be_made(monkeypatch):
    monkeypatch.setattr(weights, "usable_bytes", lambda _: 3 * 10**9)
    with pytest.raises(InputError, match=r"256 experts of r1 need 11.3 GB in fp8.*--ranks 4 or"):
        Share(PRESETS["r1"], "fp8", 1).make(0, CPU)
    with pytest.raises(InputError, match="9 ranks are more than the model's 8 experts"):
        Share(SMALL, "bf16", 9)
    with pytest.raises(InputError, match="q6_k needs a hidden size that is a multiple of 256"):
        Share(Model("narrow", 128, 8, 2, 128), "q6_k", 1)


@pytest.mark.parametrize(
    ("config", "format"),
    [
        ({"model_type": "deepseek_v4", "expert_dtype": "fp4"}, "mxfp4"),
        ({"model_type": "deepseek_v4"}, "mxfp4"),
        ({"model_type": "deepseek_v4", "expert_dtype": "fp8"}, "fp8"),
        ({"model_type": "deepseek_v4", "quantization_config": None}, "bf16"),
        ({"model_type": "deepseek_v3"}, "fp8"),
    ],
)
def test_the_default_format_is_the_models(small, tmp_path, config, format):
    path = tmp_path / "config.json"
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | fp8 | config))
    assert formats.default_format(find_model(str(tmp_path))) == format
    assert {formats.default_format(PRESETS[name]) for name in ("v4-flash", "v4-pro")} == {"mxfp4"}


def test_all_gguf_formats_are_offered():
    assert set(formats.FORMATS) == {
        "bf16",
        "fp8",
        "fp8_channel",
        "fp8_tensor",
        "mxfp4",
        "mxfp4_fp8",
        *("int4", "int4_g128", "int4_g128_zp", "nvfp4"),
        *gguf_formats(),
    }


@pytest.mark.parametrize("format", formats.FORMATS)
def test_the_baselines_get_our_weights_and_no_two_experts_are_equal(format):
    share = Share(SMALL, format, 3, 1)
    (made,) = share.make(0, CPU, for_baselines=True)
    experts = made.experts
    assert experts.held() == list(share.held) == [3, 4, 5]
    assert sum(t.nbytes for t in made.stored + made.scales) == 3 * share.expert_bytes
    w13, w2 = (
        ExpertMatrix(
            made.stored[i], matrix.format, made.scales[i] if made.scales else None, **made.extras[i]
        )
        for i, matrix in enumerate((experts.gate, experts.down))
    )
    for e in range(3):
        gate_up = torch.cat([experts.gate.dequantize(e), experts.up.dequantize(e)])
        assert torch.equal(w13.dequantize(e), gate_up)
        assert torch.equal(w2.dequantize(e), experts.down.dequantize(e))
        assert (w2.dequantize(e) - w2.dequantize(e - 1)).norm() > w2.dequantize(e).norm()


@pytest.mark.parametrize("fault", ["scaled", "nan", "idle row"])
def test_the_check_finds(fault):
    share = Share(SMALL, "bf16", 2)
    experts, batch = share.make(0, CPU)[0].experts, draw(Workload(SMALL), 1, 2000, 0, CPU)
    exact, out = Exact(share, experts, [batch]), as_layer(experts)(batch)
    assert exact.check("it", lambda _: out) < 0.005
    if fault == "scaled":
        out[1000:] *= 1.03
    elif fault == "nan":
        out[-1, -1] = torch.nan
    else:
        out[~batch.live(share.held).any(1)] = 1
    with pytest.raises(RunError, match="it is off FP32 by"):
        exact.check("it", lambda _: out)


def test_kernels_alternate_and_calls_take_the_copies_in_turn():
    log, batches = [], [draw(Workload(SMALL), 1, 1, index, CPU) for index in range(3)]
    rounds = [
        timing.Round([lambda _, copy=copy: log.append(copy) for copy in copies], batches, False)
        for copies in ("ab", "AB")
    ]
    assert [len(own) for own in timing.microseconds(rounds, 1, 2)] == [2, 2]
    assert "".join(log) == "abaABA" * 3


def test_baselines_are_checked_timed_or_named_as_absent(monkeypatch):
    monkeypatch.setattr(Rates, "measure", lambda *_: Rates(bytes_per_us=1000, flops_per_us=2000))

    def time_with(factor):
        def find_baselines(experts, **_):
            return {"a": lambda *batch: factor * experts.expected(*batch), "b": "not built"}

        request = ExpertsRequest(("bf16",), (1, 64), 1, False, 1, 2, False)
        return points.time_experts(request, Workload(SMALL), CPU, find_baselines, len, int).rows

    one, many = time_with(1)
    assert (list(one.baselines), one.absent_baselines) == (["a"], {"b": "not built"})
    assert one.errors == {"a": one.error}
    assert one.floor.us == one.floor.bytes_us == 2 * 6 * 256 * 128 / 1000
    assert many.floor.us == many.floor.flops_us == 128 * 6 * 256 * 128 / 2000
    for row in time_with(1.1):
        assert (
            not row.baselines
            and f"at {row.tokens} tokens it is off FP32" in row.absent_baselines["a"]
        )


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_on_the_gpu(mode):
    rows = rows_of("--format=q4_k", "--tokens=2,16", "--routes", f"--mode={mode}")
    for row in rows.values():
        assert list(row["routes"]) == ["grouped", "per_pair"]
        assert row["errors"]["grouped"] == row["errors"]["per_pair"] < 0.02
        assert row["weight_copies"] > 1 and len(row["experts"]["samples_us"][0]) == 9


@pytest.mark.gpu
@pytest.mark.vllm
def test_beside_the_baselines_on_the_gpu():
    fp8 = [] if describe(torch.device("cuda")).why_no_fp8() else ["fp8"]
    listed = ",".join(["bf16", *fp8, "mxfp4", "q4_k"])
    rows = rows_of(f"--format={listed}", "--tokens=4,256", "--peers")
    for (format, _), row in rows.items():
        defaults = [name for name in row["peers"] if name.endswith(" (default)")]
        assert len(defaults) == (format != "q4_k")
        assert not [why for why in row["absent_peers"].values() if "is off FP32" in why]
        assert ("TritonExperts with tuned tiles" in row["peers"]) == (format in ("bf16", "fp8"))
        assert row["errors"].keys() == row["peers"].keys()
        assert row["floor"]["us"] == max(row["floor"]["bytes_us"], row["floor"]["flops_us"]) > 0
