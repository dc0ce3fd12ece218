import pytest
from msgspec.structs import replace

from ep_plugin.options import Geometry, PhaseGeometry
from ep_plugin.tuning import Bucket, Key, Launch, Profile, Settings, global_table, resolve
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


def test_the_shipped_settings_fit_80_compute_units_at_wave_64():
    for settings in [DEFAULT, *(entry.settings for entry in global_table())]:
        launches = [launch for b in settings.buckets for launch in (b.dispatch, b.combine)]
        assert all(launch.blocks <= 80 and launch.warps <= 16 for launch in launches)
