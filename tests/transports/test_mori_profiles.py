"""Profiles on the mori transport: what reaches MORI's own config."""

import pytest
import torch
from msgspec import structs
from support import profiles
from support.mori_cluster import HIDDEN, Layer, launch, launched, lay_out

from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.runtime.self_check import self_check
from ep_plugin.tools.workloads.models import PRESETS
from ep_plugin.transports.base import Shape
from ep_plugin.transports.mori import library
from ep_plugin.tuning import Bucket, Key


def profiled_load(rank, folder):
    key = Key("stand-in", "mori", 2, 1, HIDDEN, 2, 2, "bf16", "ll", 8)
    prefill_key, tuned = structs.replace(key, family="ht", capacity=130), launch(32, 16, 4)

    def span(low, high, num_qp, geometry=tuned):
        return profiles.launches(low, high, 32, num_qp=num_qp, dispatch=geometry, combine=geometry)

    path = folder / f"{rank.index}.json"
    decode = profiles.entry(key, span(1, 4, 1), profiles.launches(5, 8))
    prefill = profiles.entry(prefill_key, span(1, 8, 4), span(9, 64, 8), span(65, 130, 8))
    options = {"capacity": 130, "ll_max_tokens": 8, "profile": str(path), "require_profile": True}
    profiles.write(path, decode, prefill)
    layer = Layer(rank, **options)
    assert list(layer.transport._ops) == [4, 8, 130]
    for bound, wanted in [
        (4, (64, 1, 32, 16, 4)),
        (5, (64, 2, 96, 64, 8)),
        (9, (192, 8, 32, 16, 4)),
    ]:
        layer.check(*layer.batch(2), bound=bound)
        assert [tuple(values) for _, *values in launched()] == [wanted] * 2
    assert str(layer.connection).count("settings=profile") == 2

    profiles.write(path, decode, profiles.entry(prefill_key, span(9, 64, 8, launch(81, 40, 16))))
    with pytest.raises(LoadError, match=r"only 80 such blocks.*`entries\[1\].launches`") as error:
        Layer(rank, **options)
    assert str(path) in str(error.value)


def test_a_profiles_ranges_get_an_op_each_and_no_needless_one(hosts, tmp_path):
    hosts().run(profiled_load, tmp_path)


def laddered_load(rank, folder):
    """Entries as a study has them, each with a QP count of its own."""

    def point(family, capacity, num_qp=None, us=90.0):
        key = Key("MI308X", "mori", 2, 1, HIDDEN, 2, 2, "bf16", family, capacity)
        times = {"measured_tokens": capacity, "reference_us": 100.0, "candidate_us": us}
        span = profiles.launches(1, capacity, accepted=bool(num_qp), num_qp=num_qp, **times)
        return profiles.entry(key, span)

    points = [point("ll", 4), point("ll", 16), point("ll", 64, 1), point("ll", 256, 3)]
    points += [point("ht", 256, 4, us=50.0), point("ll", 640, 5), point("ht", 640, 6)]
    path = profiles.write(folder / f"{rank.index}.json", *points)
    layer = Layer(rank, capacity=640, profile=path, require_profile=True)
    assert list(layer.transport._ops) == [16, 64, 256, 512, 640]
    for bound, wanted in [
        (1, ("dispatch_ll", 64, 2)),
        (17, ("dispatch_ll", 64, 1)),
        (65, ("dispatch", 256, 4)),
        (512, ("dispatch_ll", 640, 5)),
        (513, ("dispatch", 640, 6)),
    ]:
        layer.check(*layer.batch(1), bound=bound)
        assert launched()[0][:3] == wanted
    self_check(7, layer.experts, layer.transport, rank.ranks)
    assert {num_qp for _, _, num_qp, *_ in launched()} == {1, 2, 4, 5, 6}


def test_smaller_entries_are_built_as_they_were_measured_and_checked_at_load(hosts, tmp_path):
    hosts().run(laddered_load, tmp_path)


def study_load(model, wire, family, capacity, **options):
    """On 2 x 8 MI308X: the largest steps' plan as it runs, and MORI's config."""
    plan = profiles.planned(Options(wire=wire, family=family, **options), capacity, model)
    model, fp8 = PRESETS[model], torch.float8_e4m3fnuz if wire == "fp8" else None
    shape = Shape(model.hidden, model.topk, model.num_experts, capacity, torch.bfloat16, fp8)
    plan, config = lay_out(shape, plan.launches[-1])
    return plan.resolved, config


def configured(config):
    phases = (library.GEOMETRY_FIELDS[phase] for phase in ("dispatch", "combine"))
    return config.num_qp_per_pe, *(launch(*(getattr(config, f) for f in fs)) for fs in phases)


def the_study(_):
    sources = []
    for point in load_profile(profiles.SHIPPED).entries:
        (span,), key = point.launches, point.key
        load = point.model, key.wire, key.family, key.capacity
        resolved, config = study_load(*load, profile=profiles.SHIPPED, require_profile=True)
        assert config.internode_kernel == {"ll": "v2_ll", "ht": "v2"}[key.family]
        if span.accepted:
            assert configured(config) == (span.num_qp, span.dispatch, span.combine)
            assert resolved.settings.buckets == (Bucket(span.dispatch, span.combine, span.num_qp),)
        else:
            plain, plain_config = study_load(*load)
            assert (resolved.settings, resolved.source) == (plain.settings, plain.source)
            assert config == plain_config and "was rejected" in resolved.reason
        sources.append(resolved.source)
    return sources


def test_the_62_accepted_points_reach_moris_config_and_the_34_others_its_lookup(alone):
    """MORI's table has R1, whose rejected points are ten."""
    sources = alone(the_study)
    assert [sources.count(source) for source in ("profile", "table", "default")] == [62, 10, 24]


def small_capacities(_):
    loads = [study_load("r1", "bf16", "ll", n, profile=profiles.SHIPPED) for n in (4, 16, 17)]
    assert [config.max_num_inp_token_per_rank for _, config in loads] == [64] * 3
    assert [configured(config) for _, config in loads[:2]] == [
        (1, launch(80, 53, 4), launch(64, 42, 4)),
        (1, launch(32, 21, 8), launch(64, 42, 4)),
    ]
    return loads[2][0]


def test_capacity_is_matched_before_mori_rounds_it(alone):
    missed = alone(small_capacities)
    assert missed.source == "table" and "has capacity 16, not 17" in missed.reason
