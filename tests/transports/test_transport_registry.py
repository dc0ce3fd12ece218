"""A transport that is added from outside the package, and what the registry needs to be read."""

import sys
from dataclasses import replace
from inspect import signature
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
from msgspec import structs
from support import profiles
from support.cluster import Model
from support.toolchains import ROOT, run

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.errors import LoadError
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.options import Options
from ep_plugin.runtime.flag import read_options
from ep_plugin.runtime.planning import plan
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.transports.base import ConnectArgs, Delivery, Transport
from ep_plugin.transports.facts import Layer, Site, Topology
from ep_plugin.transports.registry import TRANSPORTS, register
from ep_plugin.transports.spec import TransportSpec
from ep_plugin.tuning.gpus import Gpu

R1 = Layer(7168, 8, 256, 512)
TWO_CPUS = Site([Gpu("cpu", "cpu")], Topology(("here", "here"), (None, None)))


class Pickled(Transport):
    """Sends every token to every rank, as a Python object."""

    name = "pickled"

    def __init__(self, args):
        super().__init__(args.shape)
        self._ranks = args.ranks

    def dispatch(self, x, topk_weights, topk_ids, step, span=UNTIMED):
        self.check(x, topk_weights, topk_ids, step)
        parts = list(zip(*self._ranks.share((x, topk_weights, topk_ids)), strict=True))
        rows, weights, ids = map(torch.cat, parts)
        counts = [len(theirs) for theirs in parts[0]]
        return Delivery(rows, weights, ids, torch.empty_like(rows), step, len(x), handle=counts)

    def combine(self, delivery, span=UNTIMED):
        everyones = self._ranks.share(delivery.results)
        own = [results.split(delivery.handle)[self._ranks.rank].float() for results in everyones]
        return sum(own).to(self.shape.dtype)


def why_not(layer, wire, site):
    return "it does not quantize" if wire == "fp8" else None


PICKLED = TransportSpec("pickled", f"{__name__}:Pickled", why_not)


@pytest.fixture
def registered():
    with mock.patch.dict(TRANSPORTS):
        register(PICKLED)
        yield


def serve_over_pickled(rank):
    with mock.patch.dict(TRANSPORTS):
        register(PICKLED)
        selected = read_options({"ep_plugin": {"transport": "pickled"}}).transport
        model = Model(rank.given(transport=selected))
    assert isinstance(model.transport, Pickled)
    for counts in [(5, 2), (0, 3)]:
        model.check(*model.batch(counts[rank.index]), bound=max(counts))


def test_a_registered_transport_is_selected_by_the_option_and_matches_float64(cluster):
    cluster("collective-cpu").run(serve_over_pickled)


def probe_fails_on_rank_1(rank):
    spec = replace(PICKLED, probe=lambda options, site: "no pickle" if rank.index else None)
    with mock.patch.dict(TRANSPORTS):
        register(spec)
        with pytest.raises(LoadError, match='"pickled" cannot be used: no pickle'):
            Model(rank.given(transport="pickled"))
        assert Model(rank.given(transport="auto")).transport.name == "collective"


def test_what_one_host_lacks_rules_a_transport_out_on_all(cluster):
    cluster("collective-cpu").run(probe_fails_on_rank_1)


def test_auto_takes_a_registered_transport_before_the_fallback(registered):
    plain, fp8 = (plan(R1, Options(wire=wire), TWO_CPUS) for wire in ("bf16", "fp8"))
    assert (plain.transport, plain.reason) == ("pickled", "the ranks are on CPUs")
    assert fp8.transport == "collective"
    assert fp8.reason == "the ranks are on CPUs, and it does not quantize"


def test_a_profile_may_name_a_registered_transport(registered, tmp_path):
    key = structs.replace(profiles.KEY, transport="pickled")
    assert load_profile(profiles.write(tmp_path / "p.json", profiles.entry(key))).entries
    with pytest.raises(LoadError, match="is for the peer and mori transports, not for pickled"):
        profiles.write(tmp_path / "p.json", profiles.entry(key, profiles.launches(1, 8, 4)))


@pytest.mark.parametrize("value", ["pickled", 3])
def test_the_option_lists_the_registered_names(value):
    with pytest.raises(
        LoadError, match=r'values are "auto", "local", "peer", "collective", "mori"\.'
    ):
        read_options({"ep_plugin": {"transport": value}})


@pytest.mark.parametrize("name", ["auto", "peer"])
def test_a_name_is_registered_once(name):
    with pytest.raises(ValueError, match=f'"{name}" is already a value'):
        register(replace(PICKLED, name=name))


def test_each_spec_names_something_that_takes_the_connect_arguments():
    for spec in TRANSPORTS.values():
        if spec.connect:
            (parameter,) = signature(resolve_name(spec.connect)).parameters.values()
            assert parameter.annotation is ConnectArgs, spec.name


def test_a_refusal_names_an_engines_flag_only_in_that_engines_wording():
    def refusal(site):
        with pytest.raises(LoadError) as error:
            plan(replace(R1, dtype="float16"), Options(wire="bf16"), site)
        return str(error.value)

    assert refusal(TWO_CPUS).endswith('Use "auto", or bfloat16.')
    assert refusal(replace(TWO_CPUS, wording=VLLM)).endswith('Use "auto", or --dtype bfloat16.')


def test_the_registry_needs_no_torch_and_is_not_imported_with_the_plugin_off():
    code = """
import sys
sys.modules["torch"] = None
from ep_plugin.runtime.flag import read_options
for given in (False, {"transport": "mori"}):
    read_options({"ep_plugin": given})
    print("ep_plugin.transports" in sys.modules)
"""
    assert run(sys.executable, "-c", code, cwd=ROOT).split()[-2:] == ["False", "True"]
