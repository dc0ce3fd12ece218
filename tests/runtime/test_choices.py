"""Which transport is chosen, which GPUs get FP8, and what a missing extension says."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.profiles import entry, launches, profile

from ep_plugin.errors import LoadError
from ep_plugin.ops import extension
from ep_plugin.ops.device import Device
from ep_plugin.options import Geometry, Launch, Options
from ep_plugin.runtime.connect import connect, on_the_wire
from ep_plugin.runtime.planning import plan
from ep_plugin.transports.base import Shape
from ep_plugin.transports.facts import ALONE, Layer, Site, Topology
from ep_plugin.tuning import Key

R1 = Layer(7168, 8, 256, 8192)
SHAPE = Shape(7168, 8, 256, 8192, torch.bfloat16)
NO_MORI = "amd-mori is not installed"
OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def on(hosts, gpus=True):
    return Topology(tuple(hosts), tuple(f"gpu{i}" if gpus else None for i in range(len(hosts))))


def planned(layer, topology, no_mori=None, arch="gfx942", **options):
    return plan(layer, Options(**options), Site([Device("", arch)], topology, {"mori": no_mori}))


@pytest.mark.parametrize(
    ("wanted", "shape", "topology", "no_mori", "name", "reason"),
    [
        ("auto", R1, ALONE, None, "local", "nothing is dispatched"),
        ("auto", R1, on("aaaaaaaa"), None, "peer", "8 ranks on one GPU host"),
        ("auto", R1, on("aabb"), None, "mori", "on 2 hosts"),
        ("auto", R1, on("aabb"), NO_MORI, "collective", f"on 2 hosts, and {NO_MORI}"),
        ("auto", R1, on("aa", gpus=False), None, "collective", "on CPUs"),
        ("auto", R1, on("a" * 32), None, "collective", "at most 16 ranks"),
        ("auto", replace(R1, hidden=2052), on("aa"), None, "collective", "a multiple of 8"),
        ("collective", R1, on("aa"), None, "collective", "requested"),
    ],
)
def test_transport(wanted, shape, topology, no_mori, name, reason):
    chosen = planned(shape, topology, no_mori, transport=wanted)
    assert chosen.transport == name
    assert reason in chosen.reason


@pytest.mark.parametrize(
    ("wanted", "topology", "message"),
    [
        ("peer", ALONE, "nothing to carry"),
        ("collective", ALONE, "nothing to carry"),
        ("local", on("aa"), "cannot reach the experts"),
        ("peer", on("ab"), "on 2 hosts"),
        ("peer", on("aa", gpus=False), "on CPUs"),
        ("mori", on("ab"), NO_MORI),
    ],
)
def test_a_requested_transport_is_never_swapped_for_another(wanted, topology, message):
    with pytest.raises(LoadError, match=message):
        planned(R1, topology, NO_MORI, transport=wanted)


@pytest.mark.parametrize(
    ("hosts", "gpus", "counts"),
    [
        ("aabb", "0101", (2, 2, 1)),
        ("aaaa", "0000", (1, 1, 4)),
        ("aaab", "0010", (2, 2, 2)),
        ("aab", [None] * 3, (2, 2, 1)),
    ],
)
def test_topology(hosts, gpus, counts):
    topology = Topology(tuple(hosts), tuple(gpus))
    assert (topology.num_hosts, topology.gpus_per_node, topology.ranks_per_gpu) == counts


@pytest.mark.parametrize(
    ("wanted", "arch", "fp8_experts", "encoding"),
    [
        ("auto", "sm_90", True, OCP),
        ("auto", "sm_90", False, None),
        ("bf16", "gfx950", True, None),
        ("fp8", "gfx950", False, OCP),
        ("fp8", "gfx942", False, FNUZ),
        ("fp4", "gfx942", True, torch.uint8),
    ],
)
def test_wire(wanted, arch, fp8_experts, encoding):
    chosen = planned(replace(R1, takes_fp8=fp8_experts), on("aa"), arch=arch, wire=wanted)
    assert on_the_wire(SHAPE, chosen, Device("", arch)) == replace(SHAPE, encoding=encoding)


@pytest.mark.parametrize(
    ("wanted", "stored", "wire", "hits"),
    [
        ("auto", ["bf16"], "bf16", True),
        ("auto", ["bf16", "fp8"], "fp8", True),
        ("auto", ["fp4"], "fp8", False),
        ("fp8", ["bf16"], "fp8", False),
    ],
)
def test_auto_takes_the_plain_wire_for_a_profile_that_has_only_that(wanted, stored, wire, hits):
    keys = [Key("NVIDIA H200", "peer", 2, 2, 7168, 8, 128, own, "ll", 128) for own in stored]
    selected = profile(*(entry(key, launches(1, 128, 8)) for key in keys))
    site = Site([Device("NVIDIA H200", "sm_90", 132)], on("aa"))
    options = Options(wire=wanted, require_profile=hits)
    chosen = plan(replace(R1, capacity=128, takes_fp8=True), options, site, selected)
    assert chosen.wire == wire
    assert (chosen.launches[0].resolved.source == "profile") == hits


@pytest.mark.parametrize(
    ("wanted", "shape", "message"),
    [
        ("bf16", replace(R1, dtype="float16"), "would round this model's float16"),
        ("fp8", replace(R1, hidden=2056), "a multiple of 16, not 2056"),
        ("fp4", replace(R1, hidden=2064), '"fp4" needs a hidden size that is a multiple of 32'),
    ],
)
def test_a_wire_that_does_not_fit_is_refused(wanted, shape, message):
    with pytest.raises(LoadError, match=message):
        planned(shape, on("aa"), wire=wanted)


def test_geometry_that_nothing_would_use_is_refused():
    options = Options(geometry=Geometry(dispatch=Launch(blocks=8)))
    with pytest.raises(LoadError, match="peer and mori transports, and this load uses local"):
        connect(options, SHAPE, torch.device("cpu"), None, [], None)
    for rdma in (Geometry(num_qp=2), Geometry(combine=Launch(rdma_blocks=8))):
        with pytest.raises(LoadError, match="for the mori transport, and this load uses peer"):
            planned(R1, on("aa"), geometry=rdma)


def test_fp8_by_architecture():
    has = ["cpu", "sm_89", "sm_90", "sm_120", "gfx942", "gfx950", "gfx1201"]
    lacks = ["sm_80", "gfx90a", "gfx1100", "gfx1151"]
    assert [Device("", arch).why_no_fp8() for arch in has] == [None] * len(has)
    assert all(arch in Device("", arch).why_no_fp8() for arch in lacks)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "a GPU needs the extension"),
        (SimpleNamespace(BACKEND="cuda"), "built for cuda, but this torch uses hip"),
        (SimpleNamespace(BACKEND="hip", RUNTIME_MAJOR=6), "HIP 6, but this torch uses HIP 7.1"),
    ],
)
def test_a_missing_or_foreign_extension_says_how_to_build_it(monkeypatch, module, message):
    monkeypatch.setattr(extension, "_module", None)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setitem(sys.modules, "ep_plugin._C", module)
    with pytest.raises(LoadError, match=f"{message}.*EP_PLUGIN_BACKEND=hip pip install"):
        extension.load()
