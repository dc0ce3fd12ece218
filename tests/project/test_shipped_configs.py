"""The files in integration/configs, as the plugin reads them."""

from ipaddress import ip_address

import pytest
import yaml
from msgspec.structs import replace
from support.profiles import SHIPPED, planned
from support.toolchains import ROOT

from ep_plugin.options import Options
from ep_plugin.runtime.flag import read_options

CONFIGS = {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted((ROOT / "integration/configs").iterdir())
}


@pytest.mark.parametrize("name", CONFIGS)
def test_none_opens_a_port_beyond_loopback(name):
    address = read_options(CONFIGS[name]["additional-config"]).metrics_settings.address
    hosts = [CONFIGS[name].get("host"), address and address[0]]
    assert all(ip_address(host).is_loopback for host in filter(None, hosts))
    assert (address is not None) == CONFIGS[name].get("headless", False)


@pytest.mark.parametrize("name", ["mi308x-head", "mi308x-headless"])
def test_the_two_hosts_only_select_the_profile_and_hit(monkeypatch, name):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    config = CONFIGS[name]
    options = read_options(config["additional-config"])
    assert replace(options, metrics=True) == Options(profile=SHIPPED, require_profile=True)
    ranks, per_host = config["data-parallel-size"], config["data-parallel-size-local"]
    plan = planned(options, config["max-num-batched-tokens"], ranks=ranks, per_host=per_host)
    assert (plan.transport, plan.wire) == ("mori", "bf16")
    assert sum(each.resolved.source == "profile" for each in plan.launches) == 6
