"""What `peer` must not ask of ROCm, on made-up GPUs and in the compiler's output."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.toolchains import ROOT, need_hip, run

from ep_plugin.errors import LoadError
from ep_plugin.transports import Shape, mapping, topology

R1 = Shape(7168, 8, 256, 16384, torch.bfloat16)  # at vLLM's default capacity on an MI300X


@pytest.mark.parametrize("fp8", [None, torch.float8_e4m3fnuz])
def test_no_buffer_that_an_old_rocm_would_hang_on_is_mapped(monkeypatch, fp8):
    shape, doubled = replace(R1, fp8=fp8), replace(R1, fp8=fp8, capacity=32768)
    monkeypatch.setattr(torch.version, "hip", "7.1.25424-4179531dcd")
    mapping._check_size(shape, 8)
    with pytest.raises(LoadError, match=r"cannot map a buffer of 3.5 GiB.*ROCm 7.2") as refused:
        mapping._check_size(doubled, 8)
    advised = int(re.search(r"at most (\d+) tokens", str(refused.value))[1])
    assert shape.capacity < advised < 2**31 / (8 * 2 * 7168)
    mapping._check_size(replace(shape, capacity=advised), 8)
    for newer in ("7.2.26015", "7.14.0", None):
        monkeypatch.setattr(torch.version, "hip", newer)
        mapping._check_size(doubled, 8)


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
        """#include "platform.h"
        EP_KERNEL void send(int* row) {
          row[threadIdx.x] = 1;
          ep::barrier_after_writes();
          if (threadIdx.x == 0) ep::fence_system();
        }"""
    )
    flags = [f"--offload-arch={arch}", "--offload-device-only", "-std=c++17", "-O2", "-S", "-o-"]
    code = run(need_hip(), *flags, f"-I{ROOT / 'csrc'}", "send.hip", cwd=tmp_path)
    before, after = code.split("s_barrier")
    assert re.search(r"global_store.*s_waitcnt vmcnt\(0\)", before, re.DOTALL)
    assert "buffer_wbl2" not in before and "buffer_wbl2 sc0 sc1" in after
