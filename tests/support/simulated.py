"""The command on two hosts of one MI308X each, with the stand-in for MORI and a simulated clock.

A kernel takes the time that `cost_us` gives for the geometry which MORI really launched it with.
So no test depends on how fast this machine is.
"""

import json
import os
import random
import signal
from types import SimpleNamespace

from support import mori_cluster, mori_stand_in
from support.mori_stand_in import machine

SCRIPT = ("-m", "support.simulated")
NOISE = 0.01


def cost_us(kernel, request, num_qp, tokens, alive, rules):
    """100 us, times the factor of each rule whose conditions hold."""
    facts = {
        "phase": kernel.removesuffix("_ll"),
        "blocks": request["blockNum"],
        "rdma_blocks": request["rdmaBlockNum"],
        "warps": request["warpPerBlock"],
        "num_qp": num_qp,
        "tokens": tokens,
        "alive": alive,
    }
    us = 100.0
    for conditions, factor in rules:
        us *= factor if conditions.items() <= facts.items() else 1
    return us, facts


def simulate(rank, plan):
    """`plan` has `rules`, a `log` to append each launch to, and `stop_at`: facts that interrupt."""
    from ep_plugin.ops import timers

    clock, noise, alive = SimpleNamespace(ns=0), random.Random(rank), set()
    timers.time = SimpleNamespace(perf_counter_ns=lambda: clock.ns)

    def timed(kernel, run):
        def launch(a):
            us, facts = cost_us(
                kernel, vars(a), a.numQpPerPe, a.curRankNumToken, len(alive), plan.get("rules", [])
            )
            clock.ns += round(us * noise.gauss(1, NOISE) * 1e3)
            if rank == 0 and "log" in plan:
                with open(plan["log"], "a") as log:  # noqa: PTH123
                    print(json.dumps(facts | {"pid": os.getpid()}), file=log)
            if rank == 0 and "stop_at" in plan and plan["stop_at"].items() <= facts.items():
                os.kill(os.getppid(), signal.SIGINT)
                mori_stand_in.hang()
            run(a)

        return launch

    mori_stand_in._KERNELS.update({k: timed(k, run) for k, run in mori_stand_in._KERNELS.items()})
    machine.faults["dev_comm_create"] = lambda: alive.add(object())
    machine.faults["dev_comm_destroy"] = alive.pop


if __name__ == "__main__":
    import tempfile

    from ep_plugin import cli
    from ep_plugin.tools import provenance
    from ep_plugin.tools.ranks import launcher
    from ep_plugin.tools.tuner import launches

    def join(place, *rest, real=launcher.join):
        os.environ["GROUP_RANK"] = str(place.rank)
        world = real(place, *rest)
        mori_cluster.rewire()
        simulate(place.rank, json.loads(os.environ.get("PLANTED") or "{}"))
        return world

    with tempfile.TemporaryDirectory() as folder:
        mori_cluster.install(os.environ[mori_stand_in.VARIABLE], folder)
        launches.describe = provenance.describe = mori_cluster.describe
        launcher.join = join
        cli.main()
