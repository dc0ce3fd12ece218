"""On what, and with what, a measurement is made."""

import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import msgspec
import torch

from ep_plugin.ops.device import describe
from ep_plugin.runtime.connect import Connection
from ep_plugin.tools.ranks.local_ranks import LocalRanks
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tuning import environment
from ep_plugin.tuning.gpus import is_nameless
from ep_plugin.tuning.profile import Provenance
from ep_plugin.version import installed_version, version_of

_PACKAGE = Path(__file__).parents[1]
_DRIVERS = (
    "/sys/module/amdgpu/version",
    "/sys/module/nvidia/version",
    "/proc/driver/nvidia/version",
)


class RunReport(msgspec.Struct, frozen=True, kw_only=True):
    """What every benchmark that starts ranks says of its run."""

    ok: bool = True
    model: Model
    ranks: int
    hosts: int
    shared_gpus: bool
    transport: str
    wire: str
    connection: str
    capacity: int
    warmup: int
    rounds: int
    provenance: Provenance

    @classmethod
    def of(cls, local: LocalRanks, connection: Connection, **results: Any) -> Self:
        setup, transport = local.setup, connection.transport
        return cls(
            model=setup.workload.model,
            ranks=setup.ranks,
            hosts=local.world.topology.num_hosts,
            shared_gpus=local.shares_gpus,
            transport=transport.name,
            wire=transport.shape.wire,
            connection=str(connection),
            capacity=setup.capacity,
            warmup=setup.method.warmup,
            rounds=setup.method.rounds,
            provenance=provenance_of(local, transport.name),
            **results,
        )


def provenance_of(local: LocalRanks, transport: str) -> Provenance:
    device, workload = local.world.device, local.setup.workload
    gpu, experts = describe(device), local.world.options.experts
    return Provenance(
        date=datetime.now(UTC).date().isoformat(),
        gpu=gpu.names[0] if is_nameless(gpu.name) else gpu.name,
        fabric=_fabric(local, transport),
        nic=environment.nic() if local.world.topology.num_hosts > 1 else None,
        driver=driver_version() if device.type == "cuda" else None,
        rocm=environment.rocm_version(),
        cuda=torch.version.cuda,
        mori=environment.mori_version() if transport == "mori" else None,
        torch=str(torch.__version__),
        triton=version_of("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"),
        ep_plugin=installed_version(),
        commit=commit(),
        seeds=(workload.seed,),
        routing=workload.identity(),
        mode=local.setup.method.mode,
        experts=None if experts == "auto" else experts,
    )


def commit() -> str | None:
    """Of the checkout that this package runs from, or else of the one that it was built from."""
    if _output("git", "ls-files", "__init__.py"):
        return _output("git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    recorded = _PACKAGE / "COMMIT"
    return recorded.read_text().strip() if recorded.exists() else None


def _fabric(local: LocalRanks, transport: str) -> str:
    topology = local.world.topology
    if local.setup.streams:
        return "none: the ranks are streams of one GPU"
    if local.shares_gpus:
        return "none: the ranks are processes that share GPUs"
    if transport == "local":
        return "none: one rank"
    library = "gloo" if not topology.on_gpus else "RCCL" if torch.version.hip else "NCCL"
    link = {"peer": "peer-mapped memory", "mori": "RDMA"}.get(transport, library)
    return f"{link}, {topology.num_hosts} host(s) of {topology.gpus_per_node}"


def driver_version() -> str | None:
    for path in filter(Path.exists, map(Path, _DRIVERS)):
        if version := re.search(r"\d+(\.\d+)+", path.read_text()):
            return version[0]
    versions = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return versions.split()[0] if versions else None


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, cwd=_PACKAGE, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode().strip() or None
