"""What `peer` must not ask of ROCm, on made-up GPUs and in the compiler's output."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.harness import include_flags
from support.toolchains import need_hip, run

from ep_plugin.ops.wire import encoding_of
from ep_plugin.options import Options
from ep_plugin.runtime.planning import plan
from ep_plugin.transports import topology
from ep_plugin.transports.base import Shape
from ep_plugin.transports.facts import Layer, Site, Topology
from ep_plugin.transports.peer import mapping
from ep_plugin.transports.peer.arena import arena_layout
from ep_plugin.tuning.gpus import Gpu

R1 = Layer(7168, 8, 256, 16384)  # at vLLM's default capacity on an MI300X


@pytest.mark.parametrize("wire", ["bf16", "fp8"])
def test_no_buffer_that_an_old_rocm_would_hang_on_is_mapped(wire):
    def planned(capacity, hip):
        node = Topology(("here",) * 8, tuple("01234567"))
        site = Site([Gpu("AMD Instinct MI300X", "gfx942", 304)], node, hip=hip)
        return plan(replace(R1, capacity=capacity), Options(wire=wire), site)

    old = "7.1.25424-4179531dcd"
    refused = planned(32768, old)
    most = int(re.search(r"ROCm before 7.2 .* over (\d+) tokens", refused.reason)[1])
    assert refused.transport == "collective" and most > R1.capacity
    assert planned(most, old).transport == "peer"
    shape = Shape(R1.hidden, R1.topk, R1.num_experts, most, torch.bfloat16, encoding_of(wire))
    layout = arena_layout(8 * most, shape)
    assert 0.99 * 2**31 < max(layout.results, layout.size - layout.results) < 2**31 - 2**21
    assert {planned(32768, hip).transport for hip in ("7.2.26015", "7.14.0", None)} == {"peer"}


def test_gpus_that_cannot_reach_each_other_are_not_mapped(monkeypatch):
    def properties(device):
        return SimpleNamespace(uuid="", pci_domain_id=0, pci_bus_id=device.index, pci_device_id=0)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda own, other: other == 1)

    def check(*indices):
        gpus = [topology.gpu_id(torch.device("cuda", index)) for index in indices]
        mapping._check_access(torch.device("cuda", 0), gpus)

    check(0, 1, 0, 7)  # a GPU is shared, one is hidden, and two that are out of reach are unused
    with pytest.raises(RuntimeError, match="no peer access to that of rank 2"):
        check(0, 1, 3)


@pytest.mark.build
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_a_blocks_waves_wait_for_their_stores_and_only_one_writes_l2_back(tmp_path, arch):
    (tmp_path / "send.hip").write_text(
        """#include "common/platform.h"
        EP_KERNEL void send(int* row) {
          row[threadIdx.x] = 1;
          ep::barrier_after_writes();
          if (threadIdx.x == 0) ep::fence_system();
        }"""
    )
    flags = [f"--offload-arch={arch}", "--offload-device-only", "-std=c++17", "-O2", "-S", "-o-"]
    code = run(need_hip(), *flags, *include_flags(tmp_path), "send.hip", cwd=tmp_path)
    before, after = code.split("s_barrier")
    assert re.search(r"global_store.*s_waitcnt vmcnt\(0\)", before, re.DOTALL)
    assert "buffer_wbl2" not in before and "buffer_wbl2 sc0 sc1" in after
