"""The command on a CPU that stands for a GPU: tiles take simulated times, and some have faults.

PLANTED is JSON. Its `faults` gives the fault of each set of tiles, by their text or "*". Its
`engine_us` is the time of the engine's experts, or their fault.
"""

import json
import os
import signal
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

from support.commands import finish, started

BEST_WARPS = 2  # of down, with which a call takes 80 us and not 100


def run(*args, **plan):
    quick = ("--device=cpu", "--warmup=1", "--rounds=2", "--json")
    with started("-m", __name__, *args, *quick, PLANTED=json.dumps(plan)) as process:
        return finish(process)


def strike(fault, out, is_real):
    """`is_real` is false for the masked row that only compiles."""
    if fault == "aborts the compiler" or (fault == "crashes" and is_real):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "does not compile":
        raise RuntimeError("PassManager::run failed")
    if fault == "runs out of memory":
        raise RuntimeError("HIP out of memory. Tried to allocate 2 GiB")
    if fault == "is too large":
        raise sys.modules["triton"].OutOfResources(2, 1, "shared memory")
    if fault == "spills":
        sys.modules["triton"].compiler.CompiledKernel.launch_metadata(mock.Mock(n_spills=3), 1, 0)
    if fault == "hangs" and is_real:
        time.sleep(3600)
    if fault == "is wrong":
        out.mul_(2)


def simulate(plan):
    import torch
    import triton  # noqa: F401 (once, and not in each child)

    from ep_plugin.experts import timing
    from ep_plugin.experts.backends.reference import Reference
    from ep_plugin.experts.backends.tiled import tiles_for
    from ep_plugin.tools.bench.experts.floor import Rates
    from ep_plugin.tools.ranks import supervisor
    from ep_plugin.tools.tuner import descent
    from ep_plugin.tools.tuner.expert_tiles import ExpertTiles

    clock, faults, real = SimpleNamespace(us=0.0), plan.get("faults", {}), Reference.run
    timing.time = SimpleNamespace(perf_counter=lambda: clock.us / 1e6)

    def ours(self, experts, chunk, batch):
        tiles = tiles_for(experts, batch, chunk.out.dtype)
        real(self, experts, chunk, batch)
        fault = faults.get(str(tiles), faults.get("*"))
        strike(fault, chunk.out, bool((chunk.ids >= 0).any()))
        clock.us += 10 if fault else 80 if tiles.down.warps == BEST_WARPS else 100

    def baselines(experts, **_):
        def theirs(x, weights, ids):
            out = experts.expected(x, weights, ids).to(torch.bfloat16)
            strike(plan["engine_us"], out, True)
            clock.us += 1 if isinstance(plan["engine_us"], str) else plan["engine_us"]
            return out

        return {"StandIn (default)": theirs}

    Reference.run, Rates.measure, supervisor.MARGIN_S, descent.SWEEPS = ours, lambda *_: None, 0, 1
    ExpertTiles.why_not = ExpertTiles.why_no_choice = lambda _: None
    opener = SimpleNamespace(open_baselines=lambda *_, **__: nullcontext(baselines))
    sys.modules["ep_plugin.engines.vllm.baselines"] = opener


if __name__ == "__main__":
    from ep_plugin import cli

    simulate(json.loads(os.environ["PLANTED"]))
    cli.main()
