"""A profile at load: the ranks agree on it, and its launches and tiles run."""

import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from msgspec import structs
from support import oracle
from support.cluster import HIDDEN, TOPK, Model
from support.profiles import TILES, entry, launches, write
from support.transport_cases import Lines

from ep_plugin.errors import LoadError
from ep_plugin.experts.backends import Batch
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops import extension, matmul
from ep_plugin.ops.device import Device
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.options import Options
from ep_plugin.runtime.tuned_tiles import in_rows, prove_tiles
from ep_plugin.tools.preview import kernels_of
from ep_plugin.tools.workloads import models
from ep_plugin.transports.base import Shape
from ep_plugin.transports.local import LocalTransport
from ep_plugin.tuning import Key
from ep_plugin.tuning.settings import Tile, Tiles, TileSpan

PEER = Key("cpu", "peer", 2, 2, HIDDEN, TOPK, 2, "bf16", "ll", 16)
COLLECTIVE = structs.replace(PEER, transport="collective")
FIELD = "entries[0].experts[0].ranges[1].tiles"


def unequal_files(rank, folder):
    path = folder / f"on-host-{rank.index}.json"
    given = rank.given(profile=str(path), require_profile=True)
    if rank.index == 0:
        write(path, entry(COLLECTIVE))
    with pytest.raises(LoadError, match=r"on rank 1: .*on-host-1.json\" cannot be read"):
        Model(given)
    write(path, entry(COLLECTIVE), seeds=(rank.index,))
    with pytest.raises(LoadError, match=r"differ in the profile's content: mine \(digest \w+\) on"):
        Model(given)
    with pytest.raises(LoadError, match=r"on rank 0, none on rank 1"):
        Model(rank.given(profile=None if rank.index else str(path)))

    log = Lines()
    write(path, entry(COLLECTIVE), nic="Thor\x1b")
    with mock.patch("ep_plugin.tuning.environment.nic", lambda: ["Thor\x1b", "AMD"][rank.index]):
        Model(given)
    with pytest.raises(LoadError, match=r"require_profile is set, .* has capacity 16, not 17"):
        Model(given, capacity=17)
    return log.lines


def test_ranks_agree_on_the_content_and_not_the_path(cluster, tmp_path):
    first, second = cluster("collective-cpu").run(unequal_files, tmp_path)
    assert r"on rank 1, profile mine was measured with another NIC Thor\x1b (here: AMD)" in first[0]
    assert not second


def unlike_gpus(rank, folder):
    """The profile is for rank 0's."""
    path = write(folder / f"{rank.index}.json", entry(COLLECTIVE))
    gpu = Device(["cpu", "H200"][rank.index], "cpu")
    with (
        mock.patch.object(sys.modules["ep_plugin.runtime.connect"], "describe", lambda _: gpu),
        pytest.raises(LoadError, match="has gpu cpu, not cpu and H200"),
    ):
        Model(rank.given(profile=path, require_profile=True))


def test_ranks_on_unlike_gpus_all_miss(cluster, tmp_path):
    cluster("collective-cpu").run(unlike_gpus, tmp_path)


def tuned_launches(rank, folder):
    path = folder / f"{rank.index}.json"
    given = rank.given(profile=write(path, entry(PEER, launches(3, 8, 2, 1))), geometry=None)
    model = Model(given)
    native = extension.load()
    with mock.patch.object(native, "Geometry", wraps=native.Geometry) as launch:
        for bound in (2, 3, 8, 9):
            model.check(*model.batch(2), bound=bound)
    dispatches = [call.args[1:] for call in launch.mock_calls[::2]]
    assert dispatches == [(4, 16), (2, 1), (2, 1), (4, 16)]

    write(path, entry(PEER, launches(3, 8, 100_000)))
    with pytest.raises(LoadError, match=r"This GPU holds \d+ of those") as error:
        Model(given)
    assert f"{path}: `entries[0].launches`" in str(error.value)


def test_a_range_reaches_the_kernels_and_a_device_limit_names_the_file(cluster, tmp_path):
    cluster("peer-wave32").run(tuned_launches, tmp_path)


def alone(kind, device):
    """Of a hidden size that the Hopper kernels do not take."""
    matrices = oracle.random_experts(8, 384, 128, kind, device)
    return Experts(*matrices), LocalTransport(Shape(384, 2, 8, 64, torch.bfloat16))


def test_tiles_that_do_not_compile_or_compute_stop_the_load_with_file_and_field(tmp_path):
    experts, transport = alone(torch.bfloat16, "cpu")
    arguments = 3, experts, [TileSpan(5, 9, TILES, FIELD)], transport, None, tmp_path
    prove_tiles(*arguments)
    run = Experts.run

    def wrong_if_tuned(self, x, weights, ids, out, *rest):
        run(self, x, weights, ids, out, *rest)
        out.mul_(2 if self.tuned else 1)

    for name, fault, message in [
        ("compile", mock.Mock(side_effect=Exception("out of resource")), "out of resource"),
        ("run", wrong_if_tuned, "the self-check of layer 3 over local failed"),
    ]:
        with mock.patch.object(Experts, name, fault), pytest.raises(LoadError) as error:
            prove_tiles(*arguments)
        assert f"profile {tmp_path}: `{FIELD}`" in str(error.value) and message in str(error.value)


@pytest.mark.parametrize(("hidden", "route"), [(256, "decode"), (384, "tiled")])
def test_tiles_never_replace_the_hopper_kernels(hidden, route):
    matrices = oracle.random_experts(8, hidden, 128, torch.bfloat16)
    for matrix in matrices:
        matrix.is_aligned, matrix.device_info = True, Device("NVIDIA H200", "sm_90", 132)
    experts = Experts(*matrices, tuned=(in_rows(TileSpan(1, 9, TILES, FIELD), 1),))
    assert experts.choose(Batch(8, 2, 8), torch.bfloat16)[1].name == route
    unused = experts.why_no_tiles(torch.bfloat16)
    assert bool(unused) == (route == "decode")
    model, options = models.Model("", hidden, 8, 2, 128), Options(experts="plugin")
    predicted = kernels_of(model, options, matrices[0].device_info)
    assert predicted.no_tiles == unused


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.bfloat16, "fp8"])
def test_a_profiles_tiles_run_in_their_range_and_nowhere_else(kind, tmp_path):
    experts, transport = alone(kind, "cuda")
    span = TileSpan(5, 9, TILES, FIELD)
    prove_tiles(3, experts, [span], transport, None, tmp_path)
    experts = replace(experts, tuned=(in_rows(span, 1),))
    theirs = [list(structs.astuple(tile)) for tile in (TILES.gate_up, TILES.down)]
    for tokens in (4, 5, 9, 10):
        x, weights, ids = oracle.random_batch(tokens, 384, 8, 2, torch.bfloat16, device="cuda")
        out = torch.empty_like(x)
        with mock.patch.object(matmul, "grouped_matmul", wraps=matmul.grouped_matmul) as op:
            experts.run(x, weights, ids, out, UNTIMED, None)
        assert ([call.args[-4] for call in op.mock_calls] == theirs) == (5 <= tokens <= 9)
        wanted = oracle.moe(x, experts.gate, experts.up, experts.down, weights, ids)
        oracle.assert_rows_close(out, wanted, kind)


@pytest.mark.gpu
def test_tiles_that_outgrow_shared_memory_stop_the_load(tmp_path):
    huge = Tile(16, 256, 128, 8, 8)  # two matrices of 64 KiB, several times over
    experts = Experts(*oracle.random_experts(8, 2176, 256, torch.bfloat16, "cuda"))
    transport = LocalTransport(Shape(2176, 2, 8, 64, torch.bfloat16))
    with pytest.raises(LoadError, match=r"ranges\[1\].tiles` cannot be used here.*do not compile"):
        prove_tiles(
            3, experts, [TileSpan(1, 9, Tiles(huge, huge), FIELD)], transport, None, tmp_path
        )
