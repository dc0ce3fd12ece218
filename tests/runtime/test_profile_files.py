"""What the loader takes, what it refuses, and what it knows of this host."""

import codecs
import json
import os
import re
import statistics

import pytest
from msgspec.structs import replace
from support.profiles import KEY, SHIPPED, TILES, entry, launches, profile, tiled

from ep_plugin.errors import LoadError
from ep_plugin.runtime.profiles.files import (
    MAX_BYTES,
    digest,
    encode_profile,
    load_profile,
    shipped_profiles,
)
from ep_plugin.tuning import Launch, environment
from ep_plugin.tuning.profile import Provenance

MORI = replace(KEY, transport="mori", ranks=16, experts_per_rank=16)
GOOD = profile(
    entry(
        KEY,
        launches(1, 8, 256, reference_us=20.0),
        launches(9, 512),
        tiled(256, 2048, "fp8_block", (1, 64, TILES)),
        tiled(256, 2048, "q4_k+q8_0", (1, 64, TILES)),
    ),
    entry(MORI, launches(1, 512, 64, num_qp=4, dispatch=Launch(64, 8, 32))),
    measured_by="Zoë",
)
TEXT = encode_profile(GOOD).decode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mine.json"


def refusal(path):
    with pytest.raises(LoadError) as error:
        load_profile(path)
    assert str(path) in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), sort_keys=True, ensure_ascii=False).encode(),
        TEXT.encode().ljust(MAX_BYTES),
    ],
    ids=["plain", "bom-crlf", "utf-16", "sorted", "largest"],
)
def test_the_layout_changes_neither_content_nor_digest(path, data):
    path.write_bytes(data)
    assert load_profile(str(path)) == GOOD
    assert digest(load_profile(path)) == digest(GOOD) != digest(replace(GOOD, name="other"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "truncated or not JSON"),
        (TEXT[: len(TEXT) // 2], r"truncated or not JSON \(.*line \d+"),
        ("[]", "Expected `object`, got `array`"),
        ("{}", "missing required field `format_version`"),
        ("[" * 200_000, "nested too deeply"),
        ('{"format_version": 2, "new": 1}', "`format_version` is 2, .* reads 1. Upgrade"),
        (TEXT.ljust(MAX_BYTES + 1), "too large, at over 16 MB"),
        (TEXT.replace('"topk"', '"topk": 8, "topk"'), r"duplicate key at `entries\[0\].key.topk`"),
        (TEXT.replace('"name"', '"name": "a", "name"'), "duplicate key at `name`"),
        (TEXT.replace("20.0", "NaN"), r"entries\[0\].launches\[0\].reference_us"),
        (TEXT.replace("20.0", "1e999"), r"entries\[0\].launches\[0\].reference_us"),
        (TEXT.replace('"r1"', '"\\ud800"'), "surrogates"),
    ],
    ids=lambda value: value[:12],
)
def test_a_damaged_file_is_refused(path, text, message):
    path.write_text(text)
    assert re.search(message, refusal(path))


PEER_RANGE, MORI_RANGE = "entries[0].launches[0]", "entries[1].launches[0]"
FP8_TILES, GGUF_TILES = (f"entries[0].experts[{i}].ranges[0].tiles" for i in (0, 1))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("name", "two\nlines", "printable"),
        ("entries", [], "is empty"),
        ("entries[0].key.gpu", " ", "names no GPU"),
        ("entries[0].key.transport", "auto", "one of local, peer"),
        ("entries[0].key.wire", "int4", "one of bf16"),
        ("entries[0].key.family", "auto", "Invalid enum value"),
        ("entries[0].key.capacity", 0, ">= 1"),
        ("entries[0].key.hidden", "7168", "got `str`"),
        ("entries[0].key.ranks", 1, "local has one rank"),
        ("entries[0].key.gpus_per_node", 4, "peer has on one host"),
        ("entries[0].key.ranks_per_gpu", 9, "the 8 rank(s)"),
        ("entries[0].key.topk", 257, "more than the ranks have"),
        (f"{PEER_RANGE}.min_tokens", 9, "over max_tokens 8"),
        (f"{PEER_RANGE}.measured_tokens", 513, "over the capacity"),
        (f"{PEER_RANGE}.num_qp", 2, "not for peer"),
        (f"{PEER_RANGE}.combine.rdma_blocks", 2, "not for peer"),
        (f"{PEER_RANGE}.combine.blocks", -8, ">= 1"),
        (f"{PEER_RANGE}.combine.blocks", 2**31, "<= 2147483647"),
        (f"{PEER_RANGE}.combine.warps", 33, "at most 32"),
        ("entries[0].launches[1].min_tokens", 8, "overlaps `launches[0]`"),
        ("entries[0].launches[1].max_tokens", 513, "over the capacity of 512"),
        ("entries[0].launches[1].accepted", True, "no settings"),
        (f"{MORI_RANGE}.num_qp", 0, ">= 1"),
        (f"{MORI_RANGE}.dispatch.rdma_blocks", 64, "under blocks (64)"),
        (f"{MORI_RANGE}.dispatch.warps", 17, "at most 16"),
        (f"{MORI_RANGE}.combine.blocks", 1, "2 or more"),
        ("entries[0].experts[0].format", "q4_k+q7_k", "'q7_k'"),
        ("entries[0].experts[0].num_experts", 31, "experts_per_rank"),
        ("entries[0].experts[0].ranges[0].max_tokens", 513, "over the capacity"),
        (f"{FP8_TILES}.gate_up.depth", 64, "need 128"),
        (f"{FP8_TILES}.gate_up.features", 256, "an FP8 scale covers only 128"),
        (f"{GGUF_TILES}.down.depth", 256, "need 128"),
        (f"{GGUF_TILES}.down.pairs", 16, "share one sort"),
        (f"{GGUF_TILES}.gate_up.pairs", 48, "one of 16, 32"),
        (f"{GGUF_TILES}.gate_up.stages", 0, "one of 1, 2"),
    ],
)
def test_an_impossible_value_is_refused_with_file_and_field(path, field, value, message):
    document = place = json.loads(TEXT)
    *steps, last = (int(step) if step.isdigit() else step for step in re.findall(r"\w+", field))
    for step in steps:
        place = place[step]
    place[last] = value
    path.write_text(json.dumps(document))
    assert f"`{field}`" in refusal(path) and message in refusal(path)


def test_a_misspelt_field_is_not_ignored(path):
    path.write_text(TEXT.replace('"ranks_per_gpu"', '"rank_per_gpu"'))
    assert "unknown field `rank_per_gpu` - at `entries[0].key`" in refusal(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([entry(KEY), entry(replace(KEY, gpu="mi300x"))], "`entries[1].key` is a duplicate of"),
        ([entry(KEY, *[tiled(256, 64, "dense")] * 2)], "`entries[0].experts[1]` is a duplicate"),
        ([entry(replace(KEY, transport="collective"), launches(1, 8, 4))], "not for collective"),
    ],
)
def test_what_would_not_load_is_not_written(entries, message):
    with pytest.raises(LoadError, match=re.escape(message)):
        encode_profile(profile(*entries))


def test_only_a_regular_file_is_read(path):
    assert "No such file" in refusal(path) and SHIPPED in refusal(path)
    assert "not a regular file" in refusal(path.parent)
    os.mkfifo(path)
    assert "not a regular file" in refusal(path)


def test_the_shipped_profile_is_the_published_study():
    assert list(shipped_profiles()) == [SHIPPED]
    study = load_profile(SHIPPED)
    assert json.loads(encode_profile(study)) == json.loads(shipped_profiles()[SHIPPED].read_bytes())
    ranges = [span for point in study.entries for span in point.launches]
    assert len(ranges) == 96 and all(r.has_settings == r.accepted for r in ranges)
    gains = [100 * (1 - r.candidate_us / r.reference_us) for r in ranges if r.accepted]
    assert len(gains) == 62
    assert [round(f(gains), 1) for f in (min, statistics.median, max)] == [6.4, 18.8, 38.8]
    assert study.provenance.measured_by == "AMD" and "Advanced Micro Devices" in study.license


def test_the_host_is_compared_with_what_the_provenance_records(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "RDMA_DEVICES", tmp_path / "rdma")
    versions = {"amd-mori": "1.2.4"}
    monkeypatch.setattr(environment, "version_of", lambda name, *_: versions.get(name))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    then = Provenance(nic="Broadcom Thor2", rocm="7.14", mori="1.2.4")
    assert environment.differences(Provenance()) == []
    assert environment.differences(then) == [
        "NIC Broadcom Thor2 (here: none found)",
        "ROCm 7.14 (here: none found)",
    ]

    for name, text in {
        "rdma/bnxt_re0/device/vendor": "0x14e4", "rdma/bnxt_re0/device/device": "0x1760",
        "rdma/other/device/vendor": "0xabcd", "rdma/other/device/device": "0x0001",
        ".info/version": "7.14.1-42",
    }.items():  # fmt: skip
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert environment.nic() == "Broadcom Thor2, PCI abcd:0001"
    assert environment.differences(then) == []
    study = load_profile(SHIPPED).provenance
    assert study.mori.startswith("commit") and environment.differences(study) == []
    assert environment.differences(Provenance(rocm="7.1", mori="1.2.3")) == [
        "ROCm 7.1 (here: 7.14.1)",
        "MORI 1.2.3 (here: 1.2.4)",
    ]
