"""The end-to-end benchmark: what makes a run count, its weights, and its summaries."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from integration.throughput import kernels, validity
from integration.throughput.model import count_parameters, describe_model
from integration.throughput.report import FirstTokenRow, ThroughputRow
from integration.throughput.validity import Validity


def scrape(*layers):
    return "".join(
        f'ep_plugin_per_expert_tokens_total{{layer="{layer}",expert="{expert}"}} {tokens}\n'
        for layer, load in enumerate(layers)
        for expert, tokens in enumerate(load)
    )


def test_the_model_has_v2_lites_published_size():
    assert round(count_parameters(describe_model("v2-lite", fp8=False)) / 1e9, 1) == 15.7


def test_one_layer_with_collapsed_routing_fails_the_run():
    even, collapsed = [50] * 64, [100] * 6 + [0] * 58
    for layers, effective in (([even, even], 64), ([even, collapsed], 6), ([[0] * 64], 0), ([], 0)):
        assert validity.effective_experts(scrape(*layers)) == effective
        problems = Validity(64, effective, 1, {"plugin": 0.01}).problems()
        assert ["routing is not spread" in text for text in problems] == [True] * (effective < 64)


def test_requests_that_decode_alike_and_other_weights_fail_the_run():
    assert validity.distinct_tokens([[1, 2], [3, 4]]) == 1
    alike = validity.distinct_tokens([[first, 7, 7, 7] for first in range(64)])
    same, other, broken = Validity(64, 64, alike, {"a": 0.9, "b": float("nan")}).problems()
    assert "decode the same tokens" in same
    assert other.startswith("a does not answer as stock") and broken.startswith("b does not")


def test_the_ratio_is_the_median_of_the_repeats_own_ratios():
    assert ThroughputRow("plugin", 1, [100, 200, 400], [150, 220, 360]).ratio == pytest.approx(1.1)
    assert FirstTokenRow("plugin", [60, 55, 90], [50, 50, 60]).ratio == pytest.approx(1.2)


def test_kernels_that_overlap_are_busy_once():
    events = [
        dict(name=name, ts=100 * step + start, dur=duration, tid=7)
        for step in range(kernels.STEPS)
        for name, start, duration in (("long", 0, 30), ("inside", 5, 10), ("after", 25, 15))
    ]
    head, _, _, longest, *_ = kernels.summarize(events, layers=1).splitlines()
    assert "3 launches, busy for 40 us" in head
    assert longest.split() == ["30.0", "1.0", "30.0", "long"]


@pytest.mark.vllm
def test_fp8_weights_are_the_same_on_each_load_and_as_large_as_bf16s():
    from integration.throughput.weights import SeededLoader

    def load(dtype):
        model = torch.nn.Module()
        tensors = dict(
            w13_weight=torch.empty(2, 256, 256, dtype=dtype),
            w13_weight_scale_inv=torch.ones(2, 2, 2),
        )
        for name, tensor in tensors.items():
            model.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        config = SimpleNamespace(hf_config=SimpleNamespace(num_hidden_layers=3))
        SeededLoader(None).load_weights(model, config)
        return model.w13_weight.float() * model.w13_weight_scale_inv.mean()

    first, second, dense = map(load, [torch.float8_e4m3fn] * 2 + [torch.bfloat16])
    assert torch.equal(first, second) and not torch.equal(first[0], first[1])
    assert [float(t.std()) for t in (first, dense)] == pytest.approx([256**-0.5] * 2, rel=0.02)


@pytest.mark.vllm
def test_a_servers_kernels_are_read_from_its_log(capsys):
    from integration.throughput.weights import SeededLoader

    model = torch.nn.Sequential(*(torch.nn.Module() for _ in range(4)))
    for layer in model[:2]:
        layer.quant_method = SimpleNamespace(experts_cls=type("TritonExperts", (), {}))
    model[2].quant_method = SimpleNamespace(fp8_linear=type("Cutlass", (), {})())
    config = SimpleNamespace(hf_config=SimpleNamespace(num_hidden_layers=3))
    SeededLoader(None).load_weights(model, config)
    wanted = {"experts": ["TritonExperts"], "fp8_linear": ["Cutlass"]}
    assert kernels.chosen(capsys.readouterr().out) == wanted


@pytest.mark.gpu
@pytest.mark.vllm
@pytest.mark.serve
def test_a_tiny_run_counts(tmp_path):
    options = ["--size=tiny", "--output-tokens=16", "--repeats=1", "--kernels", f"--out={tmp_path}"]
    command = [sys.executable, "-m", "integration.throughput", *options]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [row["concurrency"] for row in results["rows"]] == [1, 8, 64]
    assert results["first_token"][0]["ratio"] > 0 and results["stock_kernels"]["experts"]
    assert not results["problems"]
    assert (tmp_path / "kernels.txt").read_text().count("A step of") == 2
