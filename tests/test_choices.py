"""Which transport is chosen, which GPUs get FP8, and what a missing extension says."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ep_plugin.errors import LoadError
from ep_plugin.ops import extension
from ep_plugin.ops.device import Device
from ep_plugin.options import Geometry, Options, PhaseGeometry
from ep_plugin.transports import Shape, connect
from ep_plugin.transports.connect import choose_transport

R1 = Shape(7168, 8, 256, 8192, torch.bfloat16)


@pytest.mark.parametrize(
    ("wanted", "shape", "hosts", "on_gpu", "name", "reason"),
    [
        ("auto", R1, None, True, "local", "nothing is dispatched"),
        ("auto", R1, "aaaaaaaa", True, "peer", "8 ranks on one GPU host"),
        ("auto", R1, "aabb", True, "collective", "on 2 hosts"),
        ("auto", R1, "aa", False, "collective", "on CPUs"),
        ("auto", R1, "a" * 32, True, "collective", "at most 16 ranks"),
        ("auto", replace(R1, hidden=2052), "aa", True, "collective", "a multiple of 8"),
        ("collective", R1, "aa", True, "collective", "requested"),
    ],
)
def test_transport(wanted, shape, hosts, on_gpu, name, reason):
    chosen, why = choose_transport(wanted, shape, hosts and list(hosts), on_gpu)
    assert chosen == name
    assert reason in why


@pytest.mark.parametrize(
    ("wanted", "hosts", "on_gpu", "message"),
    [
        ("peer", None, True, "nothing to carry"),
        ("collective", None, True, "nothing to carry"),
        ("local", ["a", "a"], True, "cannot reach the experts"),
        ("peer", ["a", "b"], True, "on 2 hosts"),
        ("peer", ["a", "a"], False, "on CPUs"),
    ],
)
def test_a_requested_transport_is_never_swapped_for_another(wanted, hosts, on_gpu, message):
    with pytest.raises(LoadError, match=message):
        choose_transport(wanted, R1, hosts, on_gpu)


def test_geometry_that_nothing_would_use_is_refused():
    options = Options(geometry=Geometry(dispatch=PhaseGeometry(blocks=8)))
    with pytest.raises(LoadError, match="is for the peer transport, and this load uses local"):
        connect(options, R1, torch.device("cpu"), None, [], None)


def test_fp8_by_architecture():
    has = ["cpu", "sm_89", "sm_90", "sm_120", "gfx950", "gfx1201"]
    lacks = ["sm_80", "gfx90a", "gfx942", "gfx1100", "gfx1151"]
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
