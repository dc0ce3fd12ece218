"""What a plan makes of the shipped profile, and whose experts it expects."""

from itertools import pairwise, product

import pytest
from msgspec.structs import replace
from support.profiles import KEY, MI308X, SHIPPED, entry, launches, planned, profile

from ep_plugin.engines.vllm.prediction import predict_kernels
from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.tools.workloads.models import PRESETS
from ep_plugin.transports.registry import TRANSPORTS
from ep_plugin.tuning import make_tiers
from ep_plugin.tuning.gpus import Gpu

CAPACITIES = (4, 16, 64, 256, 1024, 4096, 8192, 16384)
SET_UPS = list(product(("r1", "v4-flash", "v4-pro"), ("bf16", "fp8")))
STUDY = {
    (point.model, point.key.wire, point.key.family, point.key.capacity): point.launches[0]
    for point in load_profile(SHIPPED).entries
}
H200, A100 = Gpu("NVIDIA H200", "sm_90", 132), Gpu("NVIDIA A100", "sm_80", 108)
AITER = {"VLLM_ROCM_USE_AITER": "1"}


def tiers_of(capacity, model="r1", **options):
    plan = planned(Options(profile=SHIPPED, **options), capacity, model)
    return [(tier.key.family, tier.key.capacity, tier.first, tier.last) for tier in plan.tiers]


@pytest.mark.parametrize("aiter", ["0", "1"])
@pytest.mark.parametrize("model", ["r1", "v4-flash", "v4-pro"])
def test_at_a_measured_capacity_selecting_the_profile_is_enough(monkeypatch, model, aiter):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", aiter)
    for capacity in CAPACITIES:
        plan = planned(Options(profile=SHIPPED, require_profile=True), capacity, model)
        assert (plan.transport, plan.tiers[0].first, plan.tiers[-1].last) == ("mori", 1, capacity)
        assert all(a.last + 1 == b.first for a, b in pairwise(plan.tiers))
        assert {t.key.capacity for t in plan.tiers} == {n for n in CAPACITIES if n <= capacity}


@pytest.mark.parametrize(("model", "wire"), SET_UPS)
def test_a_step_gets_what_was_measured_next_above_it_and_is_no_slower_for_that(model, wire):
    plan = planned(Options(profile=SHIPPED, wire=wire), 16384, model)
    for tier, running in zip(plan.tiers, plan.launches, strict=True):
        measured = min(n for n in CAPACITIES if n >= tier.first)
        point = STUDY[model, wire, tier.key.family, measured]
        (bucket,) = running.resolved.settings.buckets
        assert tier.key.capacity == measured and bucket.num_qp == point.num_qp
        if point.accepted:
            assert (bucket.dispatch, bucket.combine) == (point.dispatch, point.combine)
            assert (running.op_capacity or running.capacity) == measured

        usual = "ll" if tier.last <= 512 else "ht"
        if tier.key.family != usual:
            plain = STUDY[model, wire, usual, measured]
            assert point.accepted and point.candidate_us < plain.reference_us


def test_the_family_follows_the_evidence_unless_an_option_names_it():
    """For R1 in BF16, AMD's `ht` candidates at 1,024 and 4,096 were rejected, and `ll`'s won."""
    small = [("ll", 4, 1, 4), ("ll", 16, 5, 16), ("ll", 64, 17, 64), ("ll", 256, 65, 256)]
    large = [(1024, 257, 1024), (4096, 1025, 4096), (8192, 4097, 8192)]

    def of(*families):
        return small + [(family, *rest) for family, rest in zip(families, large, strict=True)]

    assert tiers_of(8192, wire="bf16") == of("ll", "ll", "ht")
    assert tiers_of(8192, wire="bf16", ll_max_tokens=256) == of("ht", "ht", "ht")
    assert tiers_of(8192, wire="bf16", ll_max_tokens=1024) == of("ll", "ht", "ht")
    assert tiers_of(8192, wire="bf16", family="ll") == of("ll", "ll", "ll")
    assert {family for family, *_ in tiers_of(8192, wire="bf16", family="ht")} == {"ht"}


@pytest.mark.parametrize(
    ("capacity", "options", "missed"),
    [(512, {}, 512), (2048, {}, 2048), (8193, {}, 8193), (8192, {"ll_max_tokens": 300}, 300)],
)
def test_a_capacity_that_was_not_measured_still_misses(capacity, options, missed):
    with pytest.raises(LoadError, match=rf"has capacity \d+, not {missed};"):
        tiers_of(capacity, require_profile=True, **options)
    plan = planned(Options(profile=SHIPPED, **options), capacity)
    (left,) = (each for each in plan.launches if each.capacity == missed)
    assert left.resolved.source == "default"


def test_only_mori_takes_smaller_entries_and_an_entrys_own_measurements_come_first():
    def sizes(load, *ranges):
        smaller = [entry(replace(load, capacity=n), launches(1, n, 8)) for n in (16, 64)]
        selected = profile(entry(load, *ranges), *smaller)
        per_tier = TRANSPORTS[load.transport].buffers_per_tier
        return [tier.key.capacity for tier in make_tiers(Options(), load, selected, per_tier)]

    mori = replace(KEY, transport="mori")
    assert sizes(KEY, launches(1, 512, 8)) == [512]
    assert sizes(mori, launches(1, 512, 8)) == [16, 64, 512]
    assert sizes(mori, launches(17, 64, 8), launches(65, 512, 8)) == [16, 512]


@pytest.mark.parametrize(
    ("gpu", "format", "experts", "variables", "wanted"),
    [  # whose they are, whether they take the FP8 wire, and whether tiles apply
        (H200, "fp8_block", "auto", {}, ("plugin", True, False)),
        (H200, "fp8_block", "engine", {}, ("engine", False, False)),
        (H200, "fp8_block", "engine", {"VLLM_USE_DEEP_GEMM_E8M0": "0"}, ("engine", True, False)),
        (H200, "dense", "auto", {"VLLM_BATCH_INVARIANT": "1"}, ("engine", False, False)),
        (A100, "fp8_block", "auto", {}, ("engine", False, False)),
        (A100, "dense", "auto", {}, ("measured", False, True)),
        (A100, "dense", "plugin", {}, ("plugin", False, True)),
        (A100, "q4_k+q8_0", "auto", {}, ("plugin", False, False)),
        (MI308X, "fp8_block", "auto", {}, ("measured", True, True)),
        (MI308X, "fp8_block", "auto", AITER, ("measured", False, True)),
        (MI308X, "fp8_block", "auto", {"VLLM_BATCH_INVARIANT": "1"}, ("engine", True, False)),
        (MI308X, "fp8_block", "plugin", AITER, ("plugin", True, True)),
        (MI308X, "q4_k", "auto", AITER, ("plugin", False, True)),
    ],
)
def test_whose_experts_run(gpu, format, experts, variables, wanted):
    weights = PRESETS["r1"].with_format(format).weights
    kernels = predict_kernels(weights, Options(experts=experts), gpu, variables)
    assert (kernels.chosen, kernels.takes_fp8, kernels.no_tiles is None) == wanted


def test_experts_that_a_load_would_refuse_are_refused():
    with pytest.raises(LoadError, match="lack FP8 on sm_80"):
        predict_kernels(PRESETS["r1"].weights, Options(experts="plugin"), A100, {})
