"""The installed vLLM has what the plugin attaches to. `make check-vllm` runs this."""

import pkgutil
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from ep_plugin.engines import vllm as adapter
from ep_plugin.engines.vllm import compatibility, patches, versions
from ep_plugin.options import Options

pytestmark = pytest.mark.vllm
ANY_RELEASE = Options(allow_untested=True)


@pytest.fixture
def is_0_35():
    return compatibility.SEAM.version.startswith("0.35.")


def test_the_interface_is_unchanged():
    """With the front end's modules too, which a worker does not import."""
    compatibility.SEAM.check(ANY_RELEASE, [*compatibility._interface(), *patches.every_patch()])


def test_every_module_of_the_adapter_imports():
    names = [m.name for m in pkgutil.iter_modules(adapter.__path__) if m.name != "gguf"]
    with compatibility.known_gguf_packages(ANY_RELEASE):
        assert all(import_module(f"{adapter.__name__}.{name}") for name in [*names, "gguf"])


def test_only_0_35_guesses_sequence_parallelism(is_0_35):
    assert versions.guesses_sequence_parallelism(["DeepseekV3ForCausalLM"]) == is_0_35
    with_their_own_layers = ["DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM", "GptOssForCausalLM"]
    assert not versions.guesses_sequence_parallelism(with_their_own_layers)


def test_eplbs_settings_are_read(is_0_35):
    from vllm.config import EPLBConfig

    def read(enabled, **settings):
        parallel = SimpleNamespace(enable_eplb=enabled, eplb_config=EPLBConfig(**settings))
        return versions.eplb_moves_experts(parallel), versions.eplb_has_a_plan(parallel)

    assert (read(False), read(True)) == ((False, False), (True, False))
    if not is_0_35:
        assert read(True, rebalance=False) == (False, False)
        assert read(True, initial_placement="plan.npz") == (True, True)


def test_vllm_repacks_mxfp4_for_the_baselines():
    from support import aiter_stand_in
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import AiterMxfp4Experts
    from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend

    moe = SimpleNamespace(
        in_dtype=torch.bfloat16, activation=MoEActivation.SILU, use_mxfp4_w4a4_dsv4=False
    )
    shapes = [(2, 64, 32), (2, 64, 16), (2, 64, 2), (2, 64, 1)]
    stored = [torch.randint(256, shape, dtype=torch.uint8) for shape in shapes]
    with aiter_stand_in.installed():  # whose shuffle reverses the rows
        backend = Mxfp4MoeBackend.AITER_MXFP4_BF16
        repacked = versions.repack_mxfp4(backend, AiterMxfp4Experts, moe, *stored)
    for before, after in zip(stored[:2], repacked[:2], strict=True):
        assert torch.equal(after.view(torch.uint8), before.flip(1))
