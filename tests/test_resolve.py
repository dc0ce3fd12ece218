import pytest
from msgspec.structs import replace

from ep_plugin.options import Geometry, Options, PhaseGeometry
from ep_plugin.tuning import (
    FAMILIES,
    Bucket,
    Key,
    Launch,
    Plan,
    Profile,
    Settings,
    family_capacities,
    global_table,
    plan_for,
    resolve,
)
from ep_plugin.tuning.resolver import DEFAULT
from ep_plugin.tuning.settings import TableEntry

KEY = Key("MI300X", "peer", 8, 8, 7168, 8, 32, "bf16", "ll", 512)


def uniform(blocks):
    return Settings((Bucket(Launch(blocks, 4), Launch(blocks, 4)),))


TUNED = Settings(
    (Bucket(Launch(8, 4), Launch(16, 4), max_tokens=32), Bucket(Launch(32, 8), Launch(80, 8))),
    num_qp=4,
)
PROFILE = Profile("mine", {replace(KEY, gpu="H100", hidden=1, capacity=1): uniform(1), KEY: TUNED})
TABLE = [
    TableEntry({"transport": "peer"}, uniform(2)),
    TableEntry({"transport": "peer", "gpu": "MI300X"}, uniform(3)),
    TableEntry({"transport": "peer", "gpu": "MI300X", "hidden": 2048}, uniform(4)),
]


def test_the_order_is_profile_then_table_then_default():
    found = [resolve(KEY, TABLE, PROFILE), resolve(KEY, TABLE), resolve(KEY, [])]
    assert [(r.source, r.settings) for r in found] == [
        ("profile", TUNED),
        ("table", uniform(3)),
        ("default", DEFAULT),
    ]


@pytest.mark.parametrize("field", Key.__struct_fields__)
def test_a_profile_needs_every_field_to_match_and_a_miss_names_it(field):
    was = getattr(KEY, field)
    key = replace(KEY, **{field: was * 2})
    resolved = resolve(key, TABLE, PROFILE)
    assert resolved.settings == resolve(key, TABLE).settings
    assert resolved.differing == (field,)
    assert f"{field} {was}, not {was * 2}" in resolved.reason


def test_overrides_change_only_their_fields_in_every_bucket():
    overrides = Geometry(combine=PhaseGeometry(warps=2))
    resolved = resolve(KEY, TABLE, PROFILE, overrides)
    assert resolved.source == "override"
    assert resolved.settings == Settings(
        (Bucket(Launch(8, 4), Launch(16, 2), 32), Bucket(Launch(32, 8), Launch(80, 2))), num_qp=4
    )
    assert resolve(KEY, TABLE, PROFILE, Geometry(num_qp=1)).settings.num_qp == 1
    assert resolve(KEY, TABLE, PROFILE, Geometry()).source == "profile"


def test_the_bucket_follows_the_bound():
    assert [TUNED.bucket(n).dispatch.blocks for n in (0, 32, 33, 9999)] == [8, 8, 32, 32]


@pytest.mark.parametrize("limits", [[], [8], [None, None], [64, 8, None], [8, 8, None]])
def test_buckets_must_cover_every_bound_once(limits):
    with pytest.raises(ValueError, match="rising max_tokens"):
        Settings(tuple(Bucket(Launch(1, 1), Launch(1, 1), limit) for limit in limits))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("compute_units", "blocks"), [(4, 4), (16, 16), (38, 32), (80, 80), (132, 128), (304, 256)]
)
def test_shipped_settings_are_a_block_for_each_compute_unit_at_most(family, compute_units, blocks):
    """One block of 1,024 threads is always resident, and that is 16 warps at wave 64."""
    resolved = resolve(replace(KEY, family=family), global_table(), compute_units=compute_units)
    assert resolved.source == ("table" if compute_units >= 16 else "default")
    launches = [launch for b in resolved.settings.buckets for launch in (b.dispatch, b.combine)]
    assert all(launch.blocks == blocks and launch.warps <= 16 for launch in launches)


def test_mori_is_given_only_what_was_asked_for():
    key, overrides = replace(KEY, transport="mori"), Geometry(combine=PhaseGeometry(warps=2))
    untouched = resolve(key, global_table(), compute_units=304)
    assert untouched.settings == Settings((Bucket(Launch(), Launch()),))
    changed = resolve(key, global_table(), overrides=overrides, compute_units=304)
    assert changed.settings == Settings((Bucket(Launch(), Launch(warps=2)),))


@pytest.mark.parametrize(
    ("options", "capacity", "capacities"),
    [
        (Options(), 8192, {"ll": 512, "ht": 8192}),
        (Options(), 512, {"ll": 512}),
        (Options(ll_max_tokens=8), 9, {"ll": 8, "ht": 9}),
        (Options(family="ll"), 8192, {"ll": 8192}),
        (Options(family="ht"), 4, {"ht": 4}),
    ],
)
def test_each_family_has_its_own_capacity(options, capacity, capacities):
    assert family_capacities(options, capacity) == capacities


def test_the_family_switches_after_ll_max_tokens():
    plans = [Plan(*pair, resolve(KEY, [])) for pair in family_capacities(Options(), 600).items()]
    assert [plan_for(plans, n).family for n in (0, 512, 513, 600)] == ["ll", "ll", "ht", "ht"]
