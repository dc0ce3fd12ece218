"""The choice at load, apart from any engine: the rule, the process, the cache and the ranks."""

import logging
import os
import re
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from support import profiles
from support.planted_trial import planted
from support.processes import Processes

from ep_plugin.errors import LoadError, WrongResult
from ep_plugin.formats import dense, fp8_block
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.ops.device import Device
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.description import EngineSpec, Stage
from ep_plugin.runtime.planning import ExpertSpec, plan, why_unmeasured
from ep_plugin.runtime.runtime import Runtime
from ep_plugin.runtime.trial import cache, chooser, contender, contest
from ep_plugin.runtime.trial.case import Case
from ep_plugin.runtime.trial.chooser import Chooser
from ep_plugin.runtime.trial.contest import Peer, run_trial
from ep_plugin.runtime.trial.verdict import Point, Verdict, is_faster, row_counts
from ep_plugin.transports.base import Shape
from ep_plugin.transports.facts import Layer, Site
from ep_plugin.tuning.gpus import Gpu
from ep_plugin.tuning.settings import Tile, Tiles, TileSpan

CPU = torch.device("cpu")
CASE = Case(Shape(128, 2, 4, 16, torch.bfloat16), dense.FORMAT, 64, (-1, 0, 1, -1), (1, 16))
OURS, THEIRS = Verdict(True, "faster", (Point(1, 1, 2),)), Verdict(False, "slower")
TILES = Tiles(Tile(16, 32, 64, 4, 1), Tile(16, 64, 64, 4, 1))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("gains", "wins"),
    [((1.2, 1.1, 0.96), True), ((1.02, 1.02), False), ((2, 2, 0.9), False), ((0.5, 0.8), False)],
)
def test_ours_must_be_clearly_faster_and_nowhere_much_slower(gains, wins):
    assert is_faster([Point(1, 100, 100 * gain) for gain in gains]) == wins


def test_the_sizes_run_from_a_token_of_each_engine_to_the_capacity():
    assert row_counts(1, 300) == (1, 4, 16, 64, 256, 300)
    assert row_counts(8, 8 * 8192) == (8, 32, 128, 512, 2048, 8192, 16384)


def test_a_busy_spell_on_the_gpu_changes_no_time():
    sizes = (1, 4, 16)
    delays = iter([0] * 3 + [500] * (len(sizes) * contest.TURNS // 2) + [0] * 100)
    points = contest.take_turns(sizes, lambda rows: rows + next(delays), lambda rows: 2 * rows)
    assert points == tuple(Point(rows, rows, 2 * rows) for rows in sizes)


def test_the_switch_makes_a_hopper_unmeasured(monkeypatch):
    spec = ExpertSpec("fp8_block", 7168, 256, "bfloat16")
    assert why_unmeasured(spec, Gpu("H200", "sm_90")) is None
    monkeypatch.setenv("EP_PLUGIN_HOPPER", "0")
    assert "without the Hopper kernels" in why_unmeasured(spec, Gpu("H200", "sm_90"))
    monkeypatch.setenv("EP_PLUGIN_HOPPER", "off")
    with pytest.raises(LoadError, match="EP_PLUGIN_HOPPER='off' is not valid"):
        Gpu("H200", "sm_90")


@contextmanager
def idle_peer():
    yield Peer("Idle", lambda batch: batch.x)


def trial(open_peer=idle_peer):
    before = set(psutil.Process().children())
    verdict = run_trial(CASE, CPU, open_peer)
    assert set(psutil.Process().children()) <= before
    return verdict


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("wrong", "failed to pass their check: with .* token.*, the experts' result .* by 20%"),
        ("compile", "failed to compile: OutOfResources: out of resource: planted"),
        ("abort", "failed to compile: their process ended with 'Aborted', after: LLVM ERROR"),
    ],
)
def test_a_fault_in_ours_leaves_the_engines_for_good(fault, said):
    with planted(fault):
        verdict = trial()
    assert (verdict.ours, verdict.lasting) == (False, True)
    assert re.search(said, verdict.reason)


def test_a_hang_ends_at_the_deadline_and_is_tried_again():
    with planted("hang"), mock.patch.object(contender, "PATIENCE_S", 1):
        verdict = trial()
    assert not (verdict.ours or verdict.lasting) and "took over 1 s" in verdict.reason


def test_what_lies_outside_our_kernels_is_not_held_against_them():
    def broken():
        raise ImportError("no aiter")

    with mock.patch.object(contest, "usable_bytes", lambda _: 10**8):
        cramped = trial()
    with mock.patch.object(contender, "COMMAND", ("-c", "raise SystemExit('no torch')")):
        stillborn = trial()
    found = {
        "there is room for 0.1 GB": cramped,
        "failed to start: their process ended with 1, after: no torch": stillborn,
        "the engine's could not be timed: ImportError: no aiter": trial(broken),
    }
    for said, verdict in found.items():
        assert said in verdict.reason and not (verdict.ours or verdict.lasting)


def engine_of(ranks, stage=None):
    return EngineSpec(ranks, Timeouts(30, None, 60), "tiny", stage=stage, device=CPU)


@pytest.fixture
def alone():
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    with mock.patch.object(Ranks, "share", lambda _, value: [value]):
        yield engine_of(Ranks(group, group, 60))


def start(engine, verdict=OURS, case=CASE):
    """One load's choice, and whether it measured."""
    measure, own = mock.Mock(return_value=verdict), Chooser(engine, CPU)
    choices = [own.choose(case, {}, measure) for _layer in range(2)]
    assert choices[0] == choices[1] and measure.call_count <= 1
    return choices[0]._replace(load="a"), measure.called


def test_a_verdict_is_cached_until_anything_changes(alone, monkeypatch, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "ep_plugin"):
        first, measured = start(alone)
    assert measured and start(alone, THEIRS) == (first, False)
    assert (
        f'in {cache.path_of(first.key)}. To pin the choice, set "experts": "plugin"' in caplog.text
    )
    for changes in (
        {"inner": 128},
        {"format": fp8_block.FORMAT},
        {"rows": (1, 8)},
        {"graph_rows": 8},
        {"tiles": (TileSpan(1, 4, TILES),)},
    ):
        assert start(alone, case=replace(CASE, **changes))[1], changes
    assert start(replace(alone, facts={"vLLM's version": "9"}))[1]
    (tuned := tmp_path / "tuned.csv").write_text("a")
    for name, value in (("VLLM_ROCM_USE_AITER", "1"), ("AITER_CONFIG_FMOE", str(tuned))):
        monkeypatch.setenv(name, value)
        assert start(alone)[1], name
    tuned.write_text("ab")
    assert start(alone)[1]
    for name in ("VLLM_API_KEY", "VLLM_HOST_IP", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, "elsewhere")
    assert not start(alone)[1]


def test_a_passing_failure_and_a_useless_cache_only_cost_another_trial(alone, monkeypatch):
    assert start(alone, Verdict(False, "no room", lasting=False))[1]
    choice, measured = start(alone)
    assert measured
    for damage in (b"", b"\xff{", b'{"key": {}, "verdict": {"ours": true, "reason": ""}}'):
        cache.path_of(choice.key).write_bytes(damage)
        assert start(alone) == (choice, True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache.path_of(choice.key)))  # which is no folder
    assert start(alone) == start(alone) == (choice, True)
    with choice.probation():
        assert cache.failed_probations() == {}


def test_a_failure_in_the_server_gives_the_next_start_the_engines(alone):
    choice, _ = start(alone)
    with choice.probation():
        assert start(alone) == (choice, False)  # another server, meanwhile
    for innocent in (KeyboardInterrupt(), LoadError("NaN weights")):
        with pytest.raises(type(innocent)), choice.probation():
            raise innocent
    assert start(alone) == (choice, False)
    with pytest.raises(LoadError, match="failed in the server: it is off"), choice.probation():
        raise WrongResult("it is off.")
    assert start(alone)[0].verdict.reason == "the plugin's failed in an earlier start"
    next(cache.folder().glob("*.unproven")).unlink()
    for load, still_ours in (("a", True), ("a", True), ("b", False)):
        with mock.patch("pathlib.Path.unlink"), choice._replace(load=load).probation():
            pass  # and the mark stays, as after a crash
        assert start(alone)[0].verdict.ours == still_ours


def error_of_a_huge_tensor():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 50)
    return raised.value


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError(),
        RuntimeError("HIP error: out of memory\nHIP kernel errors might be reported later"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling hipblasCreate"),
        error_of_a_huge_tensor(),
    ],
)
def test_a_lack_of_memory_in_the_server_is_not_held_against_the_kernels(alone, error):
    choice, _ = start(alone)
    with pytest.raises(type(error)) as raised, choice.probation():
        raise error
    assert raised.value is error and start(alone) == (choice, False)
    with pytest.raises(LoadError, match="failed in the server"), choice.probation():
        raise RuntimeError("out of resource: shared memory")
    assert not start(alone)[0].verdict.ours


def test_tokens_from_the_fp8_wire_pass_the_check():
    shape = replace(CASE.shape, encoding=torch.float8_e4m3fn)
    case = replace(CASE, shape=shape, format=fp8_block.FORMAT, inner=128, dispatches=True)
    verdict = run_trial(case, CPU, idle_peer)
    assert [point.rows for point in verdict.points] == [1, 16], verdict


def test_the_trial_gets_the_profiles_tiles(alone, tmp_path):
    site = Site([Gpu("cpu", "cpu")])
    key = plan(Layer(128, 2, 4, 16), Options(), site).tiers[0].key
    entry = profiles.entry(key, profiles.tiled(4, 64, "dense", (2, 8, TILES)))
    options = Options(profile=profiles.write(tmp_path / "mine.json", entry), metrics=False)
    runtime = Runtime(replace(alone, outlives_ranks=True), options)
    for inner, wanted in ((64, [(2, 8, TILES)]), (128, [])):
        spans = runtime.foresee_tiles(CASE.shape, CPU, False, dense.FORMAT, inner, range(4))
        assert [(span.min_tokens, span.max_tokens, span.tiles) for span in spans] == wanted


def join(rank, store):
    """Two pipeline stages, of two ranks and of one."""
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    stages = [(dist.new_group(members), members) for members in ([0, 1], [2])]
    (group, members), world = stages[rank // 2], dist.group.WORLD
    return engine_of(Ranks(world, world, 60), Stage(Ranks(group, group, 60), members, rank // 2))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Processes(3, join, tmp_path_factory.mktemp("trial") / "store") as processes:
        yield processes


def on_hosts(engine, folder, first, verdict, gpus=("a",) * 3, askers=(0, 1, 2), fails=False):
    """Each rank has a cache of its own, and `first` comes to the layer before the others."""
    rank = engine.ranks.rank
    os.environ["XDG_CACHE_HOME"] = str(folder / str(rank))
    with mock.patch.object(chooser, "describe", lambda _: Device(gpus[rank], "gfx1100")):
        own = Chooser(engine, CPU)
    measure = mock.Mock(side_effect=[SystemExit if verdict is None else verdict])
    if rank != first:
        dist.barrier()
    try:
        choice = own.choose(CASE, {}, measure) if rank in askers else None
    except (LoadError, SystemExit) as error:
        return type(error)
    finally:
        if rank == first:
            dist.barrier()
    if fails and rank == first:
        with pytest.raises(LoadError), choice.probation():
            raise RuntimeError
    return choice and (choice.verdict.ours, measure.called)


def test_one_rank_measures_for_all_stages_and_hosts(ranks, tmp_path):
    taken, measured = (True, False), (True, True)
    assert ranks.run(on_hosts, tmp_path, 1, OURS) == [taken, measured, taken]
    assert ranks.run(on_hosts, tmp_path, 2, THEIRS) == [taken] * 3  # each host has kept it
    for file in (tmp_path / "0").rglob("*.json"):
        file.unlink()
    assert ranks.run(on_hosts, tmp_path, 1, THEIRS) == [taken] * 3
    for file in (tmp_path / "0").rglob("*.json"):
        file.unlink()
    assert [ours for ours, _ in ranks.run(on_hosts, tmp_path, 0, THEIRS)] == [False] * 3


def test_no_rank_waits_for_one_that_lacks_the_layer_or_has_failed(ranks, tmp_path):
    assert ranks.run(on_hosts, tmp_path, 0, None) == [SystemExit, LoadError, LoadError]
    assert ranks.run(on_hosts, tmp_path, 0, OURS, "aaa", [1]) == [None, (True, True), None]


def test_a_stage_of_unlike_gpus_keeps_the_engines(ranks, tmp_path):
    unlike = (False, False)
    assert ranks.run(on_hosts, tmp_path, 0, OURS, "aba") == [unlike, unlike, (True, True)]


def test_a_failure_on_one_host_counts_on_all(ranks, tmp_path):
    ranks.run(on_hosts, tmp_path, 2, OURS, "aaa", range(3), True)
    assert ranks.run(on_hosts, tmp_path, 0, OURS) == [(False, False)] * 3
