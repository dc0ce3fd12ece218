"""Which expert kernels run, and the telemetry that says so."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import kernels
from support.oracle import random_batch, random_experts

from ep_plugin import fused_moe, last_route, mul_mat_id
from ep_plugin.experts import routes, swiglu
from ep_plugin.experts.backends import Batch, Problem, choose
from ep_plugin.experts.swiglu import Experts
from ep_plugin.metrics.routes import ROUTES
from ep_plugin.ops.device import Device
from ep_plugin.ops.timers import Timers

NVIDIA = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"]
AMD = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"]
OTHERS = ["sm_70", "gfx906", "gfx90c", "gfx1030"]
SETTINGS = ["auto", "on", "off"]
PLAIN = ["dense", "fp8_block", "fp8_channel", "mxfp4"]
Q4_K_M = ["q4_k", "q4_k", "q6_k"]

# R1's routing, which has tokens / 32 pairs for each expert.
TABLE = [
    (["cpu"], Q4_K_M, [1, 8, 4096], SETTINGS, "reference", "cpu"),
    *((NVIDIA + AMD, [kind], [1, 16], SETTINGS, "matvec", "few_tokens") for kind in PLAIN),
    (NVIDIA + AMD, ["dense"], [17, 4096], SETTINGS, "tiled", "format"),
    (NVIDIA + AMD, ["int4"], [1, 4096], SETTINGS, "tiled", "format"),
    (NVIDIA + AMD, ["q4_k", "q4_k", "fp8_block"], [1, 8], SETTINGS, "tiled", "format"),
    (NVIDIA + AMD + OTHERS, Q4_K_M, [1], SETTINGS, "per_pair", "one_token"),
    (NVIDIA + AMD + OTHERS, Q4_K_M, [2048, 10**6], SETTINGS, "tiled", "large_batch"),
    (NVIDIA, Q4_K_M, [2, 8, 9, 16, 17, 128], ["auto"], "grouped", "default"),
    (NVIDIA + AMD, Q4_K_M, [2, 8, 9, 16, 17, 128], ["on"], "grouped", "opted_in"),
    (NVIDIA + AMD + OTHERS, Q4_K_M, [2, 16], ["off"], "per_pair", "opted_out"),
    (["sm_75", *AMD, *OTHERS], Q4_K_M, [512], ["off"], "tiled", "opted_out"),
    (AMD, Q4_K_M, [2, 16], ["auto"], "per_pair", "not_opted_in"),
    (AMD, Q4_K_M, [512], ["auto"], "tiled", "not_opted_in"),
    (OTHERS, Q4_K_M, [2, 16], ["auto", "on"], "per_pair", "unsupported_gpu"),
    (OTHERS, Q4_K_M, [512], ["auto", "on"], "tiled", "unsupported_gpu"),
    # The integer matrix cores take over earlier than Triton's kernel does.
    (["sm_80", "sm_90"], Q4_K_M, [256], ["on"], "tiled", "large_batch"),
    (["sm_75", *AMD], Q4_K_M, [256], ["on"], "grouped", "opted_in"),
    (["sm_80", "sm_90"], Q4_K_M, [32], ["off"], "tiled", "opted_out"),
    (["sm_75", *AMD], Q4_K_M, [32], ["off"], "per_pair", "opted_out"),
]


def choose_route(gpu, formats, batch, setting):
    """For sizes that the Hopper kernels do not take."""
    return choose(Problem(gpu, tuple(formats), 384, 128, "bfloat16", setting), batch)[1]


@pytest.mark.parametrize(("archs", "formats", "tokens", "settings", "name", "reason"), TABLE)
def test_the_gate(archs, formats, tokens, settings, name, reason):
    for case in itertools.product(archs, tokens, settings):
        arch, count, setting = case
        route = choose_route(Device("", arch), formats, Batch(count, 8, 256), setting)
        assert route == (name, reason), case


def test_the_metric_has_a_series_for_each_row_of_the_table():
    on_hopper = {("wgmma", "hopper"), ("decode", "few_tokens")}
    assert {row[-2:] for row in TABLE} | on_hopper == set(ROUTES)


@pytest.mark.parametrize(
    ("batch", "name"),
    [
        (Batch(1, 8, 256), "decode"),
        (Batch(8, 8, 256), "decode"),
        (Batch(9, 2, 256), "wgmma"),
        (Batch(7, 10, 256), "wgmma"),
        (Batch(1, 8, 256, in_fp8=True), "wgmma"),
    ],
)
def test_which_batches_have_the_decode_kernels(batch, name):
    problem = Problem(Device("", "sm_90"), ("fp8_block",) * 3, 7168, 256, "bfloat16")
    assert choose(problem, batch)[1].name == name


def test_decode_widths_are_grouped_however_few_the_experts():
    names = [
        choose_route(Device("", "sm_90"), Q4_K_M, Batch(tokens, 64, 2), "auto").name
        for tokens in (2, 16, 17)
    ]
    assert names == ["grouped", "grouped", "tiled"]


@pytest.mark.parametrize("option", SETTINGS)
def test_the_environment_overrides_the_option(option, monkeypatch):
    for value, setting in {"": option, "1": "on", "0": "off"}.items():
        monkeypatch.setenv(routes.VARIABLE, value)
        assert routes.resolve_setting(option) == setting
    monkeypatch.setenv(routes.VARIABLE, "yes")
    with pytest.raises(ValueError, match=r"EP_PLUGIN_MMID_GROUPED is 'yes'\. Set it to 1 or 0"):
        routes.resolve_setting(option)


def test_last_route_is_that_of_this_threads_last_call(request, monkeypatch):
    kernels.use(request, monkeypatch, "wave64")
    matrices = random_experts(16, 64, 32, "q8_0")
    x, weights, ids = random_batch(3, 64, 16, 2, torch.float16)

    monkeypatch.delenv(routes.VARIABLE, raising=False)
    mul_mat_id(matrices[0], x, ids)
    assert (last_route().name, last_route().reason) == ("per_pair", "not_opted_in")
    monkeypatch.setenv(routes.VARIABLE, "1")
    fused_moe(x, *matrices, weights, ids)
    assert last_route() == ("grouped", "opted_in")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(last_route).result() is None


@pytest.mark.parametrize("place", ["wave32", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_device_counts_each_call_once(place, request, monkeypatch):
    device = kernels.use(request, monkeypatch, place)
    monkeypatch.setattr(swiglu, "SCRATCH_BYTES", 1)  # chunks of 16 tokens
    experts = Experts(*random_experts(2, 64, 32, "q8_0", device), grouped_mmid="on")
    timers = Timers(torch.device(device))
    for tokens in (1, 2, 16, 50, 0):
        x, weights, ids = random_batch(tokens, 64, 2, 2, torch.float16, device=device)
        experts.run(x, weights, ids, torch.empty_like(x), timers.span("experts", 1, 0), None)
    if device == "cuda":
        torch.cuda.synchronize()
    counts = zip(ROUTES, timers.read().routes, strict=True)
    assert {route.name: count for route, count in counts if count} == {
        "per_pair": 1,
        "grouped": 2,
        "tiled": 1,
    }
