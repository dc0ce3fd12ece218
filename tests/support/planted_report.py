"""The command on a machine that seems to have two MI308Xs, with the faults that PLANTED names.

The kernel checks that are not planted only pass. With `mori`, the ranks have MORI's stand-in.
"""

import json
import os
import resource
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

SCRIPT = ("-m", "support.planted_report")
PRIVATE = (
    *("/home/alice/models/Secret-7B", "alice@corp.example", "gpu-node-17", "10.20.30.40"),
    *("fe80::1c2d:3e4f", "3c:ec:ef:12:34:56", "GPU-8f2a1c3e-1111-2222-3333-444455556666"),
    *("692251001124", "hf_AbCdEfGhIjKlMnOp", "https://alice:hunter2@proxy.corp:3128/x"),
    "AcmeSchedulerError",
)


def crash(plan):
    print(f"Memory access fault by GPU node-2 on address 0x7f12. {' '.join(PRIVATE)}", flush=True)
    os.abort()


def hang(plan):
    """As a compiler does, under a lock file and in a process group of its own."""
    if "deaf" in plan:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    compiler = subprocess.Popen(["sleep", "600"], start_new_session=True)
    folder = Path(plan["folder"])
    try:
        (folder / "lock").touch()
        (folder / "pids").write_text(f"{os.getpid()} {compiler.pid} {tempfile.gettempdir()}")
        time.sleep(600)
    finally:
        (folder / "lock").unlink()


def leak(plan):
    names = f"{socket.gethostname()} {os.environ['PLANTED_KEY']}"
    raise OSError(f"illegal instruction: {names} {', '.join(map(repr, PRIVATE))}")


def fill(plan):
    raise RuntimeError("HIP error: out of memory")


def passes(plan):
    from ep_plugin.tools.report.work import Answer

    assert resource.getrlimit(resource.RLIMIT_CORE) == (0, 0)
    assert os.environ["HSA_DISABLE_COREDUMP_ON_EXCEPTION"] == "1"
    return Answer()


def plant(plan):
    import torch

    from ep_plugin.tools.doctor.findings import Extension, Facts, GpuInfo
    from ep_plugin.tools.report import kernels, pool, software
    from ep_plugin.tools.report.work import Answer

    gpus = [GpuInfo(index, "MI308X", "gfx942", 80, 192 << 30, False) for index in (0, 1)]
    versions = {"torch": "2.11.0+rocm7.2.acme.git1a2b3c4"}
    software._doctor = lambda _: Answer(facts=Facts(versions, gpus, Extension("hip", ["gfx942"])))
    kernels.device_of = lambda context: torch.device("cpu")
    for name in ("_sort", "_sum", "_wire", "_clock", "_counters"):
        setattr(kernels, name, lambda *_, name=name: globals()[plan.get(name, "passes")](plan))
    pool._LEAST_PATIENCE_S = plan.get("patience", 120)


def give_mori(folder):
    from ep_plugin.tools.ranks import launcher
    from ep_plugin.tools.report import transports
    from support import mori_cluster, mori_stand_in

    def join(*arguments, real=launcher.join):
        world = real(*arguments)
        mori_cluster.rewire()
        return world

    mori_cluster.install(os.environ[mori_stand_in.VARIABLE], folder)
    launcher.join = join
    transports._on_gpus = lambda context: False


if __name__ == "__main__":
    from ep_plugin import cli

    planned = json.loads(os.environ["PLANTED"])
    plant(planned)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as the tests may run under nohup
    with tempfile.TemporaryDirectory() as scratch:
        if "mori" in planned:
            give_mori(scratch)
        cli.main()
