"""A profile goes by what a GPU is, and not by what its driver calls it."""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from support.profiles import KEY, SHIPPED, entry, launches, planned, profile

from ep_plugin.ops import device
from ep_plugin.options import Options
from ep_plugin.runtime.planning import plan
from ep_plugin.transports.facts import Layer, Site, Topology
from ep_plugin.tuning.gpus import Gpu

NAMELESS = "AMD Radeon Graphics"


def on_rocm(monkeypatch, bus, name, arch, units, pci_id):
    """What describe() makes of torch's properties and of sysfs."""
    if pci_id:
        (bus / "0001:c5:00.0").mkdir()
        (bus / "0001:c5:00.0/vendor").write_text("0x1002\n")
        (bus / "0001:c5:00.0/device").write_text(f"{pci_id:#x}\n")
    properties = SimpleNamespace(
        name=name, gcnArchName=f"{arch}:sramecc+:xnack-", multi_processor_count=units,
        pci_domain_id=1, pci_bus_id=0xC5, pci_device_id=0,
    )  # fmt: skip
    monkeypatch.setattr(device, "PCI_DEVICES", bus)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    return device.describe(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("gpu", "identity"),
    [
        ((NAMELESS, "gfx942", 80, 0x74A2), "AMD Instinct MI308X"),
        (("", "gfx942", 80, 0x74B6), "AMD Instinct MI308X"),
        (("", "gfx942", 80, None), "AMD Instinct MI308X"),
        (("AMD Instinct MI308X VF", "gfx942", 80, None), "AMD Instinct MI308X"),
        (("AMD Instinct MI308X OAM", "gfx942", 80, 0x74A2), "AMD Instinct MI308X OAM"),
        ((NAMELESS, "gfx942", 304, 0x74A5), "AMD Instinct MI325X"),
        ((NAMELESS, "gfx950", 256, 0x75A3), "AMD Instinct MI355X"),
        ((NAMELESS, "gfx942", 304, None), "AMD gfx942, 304 CUs"),
        ((NAMELESS, "gfx1030", 80, 0x73BF), "AMD gfx1030, 80 CUs"),
        (("AMD Instinct MI308X", "gfx942", 20, 0x74A2), "AMD Instinct MI308X, 20 CUs"),
    ],
)
def test_only_an_mi308x_hits_the_shipped_profile(monkeypatch, tmp_path, gpu, identity):
    found = on_rocm(monkeypatch, tmp_path, *gpu)
    load = planned(Options(profile=SHIPPED), 16, gpu=found)
    assert load.tiers[-1].key.gpu == identity
    hits = any(each.resolved.source == "profile" for each in load.launches)
    assert hits == (gpu[1:3] == ("gfx942", 80))


def resolved(stored_name, *gpus):
    selected = profile(entry(replace(KEY, gpu=stored_name), launches(1, 512, 8)))
    site = Site(gpus, Topology(("a",) * 8, tuple("01234567")))
    return plan(Layer(7168, 8, 256, 512), Options(), site, selected).launches[0].resolved


@pytest.mark.parametrize(
    ("stored_name", "gpu", "hits"),
    [
        ("AMD Instinct MI300X VF", Gpu("AMD Instinct MI300X VF", "gfx942", 304, 0x74B5), True),
        ("AMD Instinct MI300X VF", Gpu(NAMELESS, "gfx942", 304, 0x74A1), True),
        ("AMD Instinct MI300X", Gpu("AMD Instinct MI300X", "gfx942", 38, 0x74A1), False),
        ("AMD Instinct MI300X", Gpu(NAMELESS, "gfx942", 304, 0x74A5), False),
        ("AMD Radeon RX 7900 XTX", Gpu("AMD Radeon RX 7900 XTX", "gfx1100", 48, 0x744C), True),
        ("AMD gfx1100, 48 CUs", Gpu("AMD Radeon RX 7900 XTX", "gfx1100", 48, 0x744C), True),
        ("AMD gfx1100, 48 CUs", Gpu("", "gfx1100", 48), True),
        ("NVIDIA H200", Gpu("NVIDIA H200", "sm_90", 132), True),
        ("NVIDIA H200", Gpu("NVIDIA H100 80GB HBM3", "sm_90", 132), False),
        (NAMELESS, Gpu(NAMELESS, "gfx942", 80, 0x74A2), False),
        (NAMELESS, Gpu(NAMELESS, "gfx950", 256), False),
    ],
)
def test_a_stored_name_hits_where_it_tells_the_card(stored_name, gpu, hits):
    found = resolved(stored_name, gpu)
    assert (found.source == "profile") == hits
    assert ("fits any card" in found.reason) == (stored_name == NAMELESS)


def test_hosts_may_call_one_card_by_different_names_but_not_two_cards_by_one():
    named, nameless = (Gpu(name, "gfx942", 304, 0x74A1) for name in ("MI300X", NAMELESS))
    assert resolved("MI300X", nameless, named).source == "profile"
    assert resolved("MI300X", nameless, Gpu(NAMELESS, "gfx942", 80, 0x74A2)).source == "table"
