import pytest
from msgspec.structs import replace
from support.profiles import KEY, TILES, entry, launches, profile, tiled

from ep_plugin.abi import FAMILIES
from ep_plugin.errors import LoadError
from ep_plugin.options import Geometry, Options
from ep_plugin.transports.peer.spec import DEFAULT
from ep_plugin.transports.registry import TRANSPORTS
from ep_plugin.tuning import (
    Bucket,
    Key,
    Launch,
    LaunchPlan,
    Settings,
    Tier,
    make_tiers,
    plan_for,
    resolve,
    resolve_plans,
)
from ep_plugin.tuning.gpus import canonical_gpu
from ep_plugin.tuning.profile_use import ExpertKey, choose
from ep_plugin.tuning.table import TableEntry, load_table
from ep_plugin.tuning.tiers import family_capacities

R1 = ExpertKey(256, 2048, "dense")
MORI = replace(KEY, transport="mori", ranks=16)
COLLECTIVE = replace(KEY, transport="collective")
MORIS_DEFAULT = TRANSPORTS["mori"].launches.default


def uniform(blocks):
    return Settings((Bucket(Launch(blocks, 4), Launch(blocks, 4)),))


def limits_and_blocks(resolved):
    return [(bucket.max_tokens, bucket.dispatch.blocks) for bucket in resolved.settings.buckets]


def choice_for(key, selected, experts=R1, no_tiles=None, **options):
    options, tiers = Options(profile="mine.json", **options), [Tier(key, 1, key.capacity)]
    plans = () if key == COLLECTIVE else resolve_plans(options, tiers, selected, 304, DEFAULT)
    (choice,) = choose(options, tiers, plans, selected, experts, no_tiles)
    return choice


TUNED = Settings(
    (Bucket(Launch(8, 4), Launch(16, 4), max_tokens=32), Bucket(Launch(32, 8), Launch(80, 8)))
)
PROFILE = profile(
    entry(replace(KEY, gpu="H100", hidden=1, capacity=1), launches(1, 1, 1)),
    entry(
        KEY,
        launches(33, 512, 32, 8, combine=Launch(80, 8)),
        launches(1, 32, 8, combine=Launch(16, 4)),
    ),
)
TABLE = [
    TableEntry({"transport": "peer"}, uniform(2)),
    TableEntry({"transport": "peer", "gpu": KEY.gpu}, uniform(3)),
    TableEntry({"transport": "peer", "gpu": KEY.gpu, "hidden": 2048}, uniform(4)),
]


def test_the_order_is_profile_then_table_then_default():
    found = [resolve(KEY, TABLE, PROFILE), resolve(KEY, TABLE), resolve(KEY, [], default=DEFAULT)]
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
    missed = choice_for(key, PROFILE)
    assert (missed.outcome, missed.differing, missed.capacities) == ("miss", (field,), (512,))
    assert f"{field} {was}, not {was * 2}" in resolved.reason
    with pytest.raises(LoadError, match=f"require_profile is set, and mine.json .*{field} {was}"):
        choice_for(key, PROFILE, require_profile=True)


def test_a_gpu_matches_however_it_is_spelt_and_no_other_card_does():
    for name in ("MI300X", "mi300x", "AMD Instinct MI300X OAM"):
        assert resolve(replace(KEY, gpu=name), TABLE, PROFILE).source == "profile"
    cards = ["MI300X", "MI300X VF", "MI308X", "H100", "H100 PCIe", "H100 80GB HBM3", "H200"]
    assert len(set(map(canonical_gpu, cards))) == len(cards)


def test_a_miss_prefers_another_capacity_to_another_family_and_never_interpolates():
    sizes = [("ht", 512), ("ll", 1024), ("ll", 511), ("ll", 4)]
    others = profile(
        *(entry(replace(KEY, family=f, capacity=n), launches(1, n, 9)) for f, n in sizes)
    )
    resolved = resolve(KEY, TABLE, others)
    assert resolved.settings == uniform(3)
    assert "has capacity 511, not 512; capacities on offer: 4, 511, 1024;" in resolved.reason


def test_gaps_and_rejected_ranges_keep_the_lookups_buckets():
    ranges = launches(1, 4, 9), launches(5, 100), launches(200, 300, 9), launches(301, 400, 9)
    resolved = resolve(
        KEY, load_table().transports, profile(entry(KEY, *ranges)), compute_units=304
    )
    assert limits_and_blocks(resolved) == [(4, 9), (64, 256), (199, 256), (400, 9), (None, 256)]
    plain = resolve(KEY, load_table().transports, compute_units=304).settings
    for bound in (5, 64, 65, 199, 401, 512):
        got, wanted = resolved.settings.bucket(bound), plain.bucket(bound)
        assert replace(got, max_tokens=wanted.max_tokens) == wanted
    assert resolved.reason.endswith(
        "1-4, 200-300, 301-400 tokens; for other steps the global table matches"
    )


def test_a_range_sets_only_the_fields_that_it_has():
    only_qps = profile(entry(MORI, launches(1, 8, accepted=True, num_qp=4), launches(9, 512)))
    assert resolve(MORI, TABLE, only_qps).settings.buckets == (
        Bucket(Launch(), Launch(), num_qp=4, max_tokens=8),
        Bucket(Launch(), Launch()),
    )
    only_warps = profile(entry(KEY, launches(1, 512, accepted=True, combine=Launch(warps=2))))
    assert resolve(KEY, TABLE, only_warps).settings.buckets == (Bucket(Launch(3, 4), Launch(3, 2)),)


def test_an_entry_that_was_rejected_is_measured_and_no_miss():
    rejected = profile(entry(KEY, launches(1, 512), tiled(*R1, (1, 512, None))))
    assert resolve(KEY, TABLE, rejected).settings == resolve(KEY, TABLE).settings
    choice = choice_for(KEY, rejected, require_profile=True)
    assert (choice.outcome, choice.source, choice.differing) == ("measured", "table", ())
    assert "measured 1-512 tokens, but its candidate was rejected" in choice.reason


def test_a_prefill_entry_never_reaches_decode():
    keys = [MORI, replace(MORI, family="ht", capacity=4096)]
    ranges = launches(1, 512, 7), launches(513, 1024, 8), launches(1025, 4096, 9)
    tiles = tiled(*R1, (1, 8, TILES), (9, 600, TILES))
    selected = profile(
        entry(keys[1], *ranges, tiles), entry(replace(MORI, capacity=4096), ranges[0])
    )
    tiers = make_tiers(Options(), keys[1], selected, buffers_per_tier=True)
    assert tiers == (Tier(keys[0], 1, 512), Tier(keys[1], 513, 4096))
    plans = resolve_plans(Options(), tiers, selected, 80, MORIS_DEFAULT)
    assert [limits_and_blocks(p.resolved) for p in plans] == [
        [(None, None)],
        [(1024, 8), (None, 9)],
    ]
    decode, prefill = choose(Options(), tiers, plans, selected, R1)
    assert (decode.outcome, decode.tiles) == ("miss", ())
    assert [(s.min_tokens, s.max_tokens, s.field) for s in prefill.tiles] == [
        (513, 600, "entries[0].experts[0].ranges[1].tiles")
    ]


@pytest.mark.parametrize(
    ("field", "value"), [("num_experts", 250), ("intermediate", 64), ("format", "q8_0")]
)
def test_tiles_need_their_own_layer(field, value):
    tiles, other = tiled(*R1, (1, 8, TILES)), R1._replace(**{field: value})
    selected = profile(entry(KEY, launches(1, 8, 9), tiles), entry(COLLECTIVE, tiles))
    hit = choice_for(COLLECTIVE, selected)
    assert (hit.outcome, hit.source, hit.tiles[0].tiles) == ("hit", "profile", TILES)
    for key, outcome in ((KEY, "hit"), (COLLECTIVE, "miss")):
        choice = choice_for(key, selected, other)
        assert (choice.outcome, choice.differing, choice.tiles) == (outcome, (field,), ())
        assert f"they are for {field} {getattr(R1, field)}, not {value}" in choice.reason


def test_tiles_that_would_not_run_are_no_hit_and_stop_no_load():
    selected = profile(entry(COLLECTIVE, tiled(*R1, (1, 8, TILES))))
    choice = choice_for(COLLECTIVE, selected, no_tiles="others run", require_profile=True)
    assert (choice.outcome, choice.source, choice.tiles) == ("measured", "default", ())
    assert choice.reason.endswith("its tiles are not used, as others run")


def test_overrides_change_only_their_fields_in_every_bucket():
    overrides = Geometry(combine=Launch(warps=2))
    resolved = resolve(KEY, TABLE, PROFILE, overrides)
    assert resolved.source == "override"
    assert resolved.settings == Settings(
        (Bucket(Launch(8, 4), Launch(16, 2), max_tokens=32), Bucket(Launch(32, 8), Launch(80, 2)))
    )
    qps = profile(entry(MORI, launches(1, 8, accepted=True, num_qp=4)))
    merged = resolve(MORI, TABLE, qps, Geometry(num_qp=1)).settings
    assert merged.buckets == (Bucket(Launch(), Launch(), num_qp=1),)
    assert resolve(KEY, TABLE, PROFILE, Geometry()).source == "profile"


def test_the_bucket_follows_the_bound():
    assert [TUNED.bucket(n).dispatch.blocks for n in (0, 32, 33, 9999)] == [8, 8, 32, 32]


@pytest.mark.parametrize("limits", [[], [8], [None, None], [64, 8, None], [8, 8, None]])
def test_buckets_must_cover_every_bound_once(limits):
    with pytest.raises(ValueError, match="rising max_tokens"):
        Settings(tuple(Bucket(Launch(1, 1), Launch(1, 1), max_tokens=limit) for limit in limits))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("compute_units", "blocks"), [(4, 4), (16, 16), (38, 32), (80, 80), (132, 128), (304, 256)]
)
def test_shipped_settings_are_a_block_for_each_compute_unit_at_most(family, compute_units, blocks):
    """One block of 1,024 threads is always resident, and that is 16 warps at wave 64."""
    key = replace(KEY, family=family)
    resolved = resolve(key, load_table().transports, compute_units=compute_units, default=DEFAULT)
    assert resolved.source == ("table" if compute_units >= 16 else "default")
    launches = [launch for b in resolved.settings.buckets for launch in (b.dispatch, b.combine)]
    assert all(launch.blocks == blocks and launch.warps <= 16 for launch in launches)


def test_mori_is_given_only_what_was_asked_for():
    key, overrides = replace(KEY, transport="mori"), Geometry(combine=Launch(warps=2))
    untouched = resolve(key, load_table().transports, compute_units=304, default=MORIS_DEFAULT)
    assert untouched.settings == Settings((Bucket(Launch(), Launch()),))
    changed = resolve(key, load_table().transports, None, overrides, 304, default=MORIS_DEFAULT)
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
    plans = [
        LaunchPlan(*pair, resolve(KEY, [])) for pair in family_capacities(Options(), 600).items()
    ]
    assert [plan_for(plans, n).family for n in (0, 512, 513, 600)] == ["ll", "ll", "ht", "ht"]
