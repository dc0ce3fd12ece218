"""Layers, topologies and installations that the mori transport refuses."""

import os
import re
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from support import mori_cluster
from support.mori_cluster import R1, Layer, lay_out, plan_of, set_up_alone
from support.mori_stand_in import machine
from support.processes import Processes
from support.toolchains import ROOT, run

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.errors import LoadError
from ep_plugin.runtime.connect import layer_of
from ep_plugin.transports.facts import Site, Topology
from ep_plugin.transports.mori import library, limits, spec
from ep_plugin.tuning.gpus import Gpu


def test_importing_the_plugin_does_not_import_mori(wheel):
    code = "import sys, ep_plugin.layer, ep_plugin.transports.mori.connect"
    code += "; print('mori' in sys.modules)"
    assert run(sys.executable, "-c", code, cwd=ROOT, PYTHONPATH=wheel).split()[-1] == "False"


def obstacle(_, hosts="a" * 8 + "b" * 8, gpus=None, owners=None, untested=False, **changes):
    shape, size = replace(R1, **changes), len(hosts)
    topology = Topology(tuple(hosts), tuple(gpus or map(str, range(size))))
    owners = owners or [expert * size // shape.num_experts for expert in range(shape.num_experts)]
    site = Site([Gpu("", mori_cluster.gpu.arch)], topology, wording=VLLM)
    misfit = limits.why_not(layer_of(shape, False, owners), shape.wire, site)
    return misfit or spec.why_no_mori(untested, VLLM)


def obstacle_with(_, arguments):
    return obstacle(_, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": "aaaa"}, "on one host"),
        ({"hosts": "aaab"}, "[3, 1] ranks"),
        ({"hosts": "abab"}, "numbered one after the other"),
        ({"hosts": "aabb", "gpus": "0001"}, "2 ranks share a GPU"),
        ({"hosts": "a" * 128 + "b" * 128}, "at most 64"),
        (
            {"hosts": "abcdefghijklmnop"},
            "with 16 hosts and 256 experts MORI needs it to be from 16",
        ),
        ({"topk": 64}, "from 2 to 63"),
        ({"hosts": "ab", "num_experts": 4}, "from 2 to 4"),
        ({"dtype": torch.float16}, "no kernels for torch.float16"),
        ({"hidden": 2884}, "5768 bytes"),
        ({"hidden": 2888, "encoding": torch.float8_e4m3fnuz}, "2888 bytes"),
        ({"encoding": torch.uint8}, "no FP4 kernels between hosts"),
        ({"num_experts": 30}, "30 experts are on 16 ranks"),
        ({"owners": list(range(16)) * 16}, "--expert-placement-strategy linear"),
        ({"capacity": 2**23}, "32-bit routes hold 8388544"),
    ],
)
def test_what_mori_cannot_express_is_named(alone, arguments, message):
    assert message in alone(obstacle_with, arguments)


def limits_of_mori_itself(_):
    mori = library.MoriApi()
    for hosts, topk in [(2, 1), (2, 2), (8, 7), (8, 8), (2, 63), (2, 64)]:
        for dtype in (torch.bfloat16, torch.float32):
            _, config = lay_out(replace(R1, topk=topk, dtype=dtype), plan_of(), hosts)
            names = [str(rank * hosts // 16) for rank in range(16)]
            ours = obstacle(_, names, topk=topk, dtype=dtype)
            assert bool(object.__new__(mori.op)._unsupported(config)) == bool(ours), (hosts, topk)
    _, config = lay_out(replace(R1, encoding=torch.float4_e2m1fn_x2), plan_of())
    assert "has no internode kernel" in object.__new__(mori.op)._unsupported(config)[0]
    with pytest.raises(LoadError, match=r"MORI refuses this layer: .*aligned"):
        lay_out(replace(R1, hidden=2884), plan_of())


def test_the_refusals_agree_with_moris_own(alone):
    alone(limits_of_mori_itself)


def unfit_installations(_):
    import mori
    from mori.ops.dispatch_combine_v2 import EpDispatchCombineOp, dispatch_combine_op

    assert (mori.__version__, obstacle(_)) == (library.CHECKED_VERSION, None)
    with patch.object(mori, "__version__", "1.2.5"):
        assert re.search('version 1.2.5, .* "allow_untested"', obstacle(_))
        assert obstacle(_, untested=True) is None
        with patch.object(library, "_FIELDS", ("active_qps",)):
            assert "its op has no active_qps" in obstacle(_, untested=True)
        close = EpDispatchCombineOp.close
        del EpDispatchCombineOp.close
        assert "its op has no close" in obstacle(_, untested=True)
        EpDispatchCombineOp.close = close
    with patch.object(dispatch_combine_op, "WAVE", 32):
        assert "unset MORI_WAVE_SIZE" in obstacle(_)
    with patch.object(spec, "RDMA_DEVICES", spec.RDMA_DEVICES / "none"):
        assert "no RDMA device" in obstacle(_)
    for arch in ("cpu", "sm_90", "gfx90a", "gfx1201"):
        with patch.object(mori_cluster.gpu, "arch", arch):
            assert f"gfx942 or gfx950, and the device is {arch}" in obstacle(_)


def test_an_unfit_installation_is_named(alone):
    alone(unfit_installations)


def without_native_code(_, wheel):
    with patch.object(library, "find_spec", lambda name: None):
        missing = obstacle(_)
    sys.path.insert(0, wheel)
    sys.modules["mori.cco.cco"] = None  # as on a machine without ROCm, whatever this one has
    return missing, obstacle(_)


def test_a_missing_or_broken_mori_is_named(wheel, tmp_path):
    with Processes(1, set_up_alone, None, tmp_path) as process:
        ((missing, broken),) = process.run(without_native_code, wheel)
    assert missing.startswith("amd-mori is not installed (use vLLM's ROCm image, which has MORI")
    assert broken.startswith("MORI does not load: ") and "mori.cco.cco" in broken


def one_rank_differs(rank):
    import mori

    machine.calls.clear()
    with patch.object(mori, "__version__", "1.2.5" if rank.index else "1.2.4"):
        assert re.match(r"transport=collective .*version 1\.2\.5", str(Layer(rank).connection))
        with pytest.raises(LoadError, match=r'"mori" cannot be used: MORI is version 1\.2\.5'):
            Layer(rank, transport="mori")
        with pytest.raises(LoadError, match=r"differ in MORI's version: 1\.2\.4 on rank 0"):
            Layer(rank, allow_untested=True)
    for value, message in [
        ("64,32,8", r"differ in MORI's launch settings.*MORI_EP_DISP_GEOM=64,32,8.* on rank 1"),
        ("1,1,8", r"on rank 1: .*blocks must be 2 or more"),
    ]:
        variables = {"MORI_EP_DISP_GEOM": value} if rank.index else {}
        with patch.dict(os.environ, variables), pytest.raises(LoadError, match=message):
            Layer(rank)
    assert machine.calls == []


def test_one_ranks_obstacle_stops_all_before_mori_is_called(hosts):
    hosts().run(one_rank_differs)
