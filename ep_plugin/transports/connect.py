"""Chooses a transport at load, and sets it up on all ranks together."""

import socket
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from ep_plugin.errors import LoadError
from ep_plugin.ops.device import describe
from ep_plugin.options import Geometry, Options
from ep_plugin.transports.base import Deadline, Shape, Transport
from ep_plugin.transports.collective import CollectiveTransport
from ep_plugin.transports.local import LocalTransport
from ep_plugin.transports.peer import PeerTransport, why_no_peer
from ep_plugin.transports.ranks import Ranks
from ep_plugin.tuning import Key, Resolved, global_table, resolve

_WIRES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Connection:
    transport: Transport
    reason: str
    resolved: Resolved | None = None  # only `peer` has launch settings

    def __str__(self) -> str:
        text = f"transport={self.transport.name} ({self.reason})"
        if not isinstance(self.transport, LocalTransport):
            text += f" wire={_WIRES[self.transport.shape.dtype]}"
        if self.resolved is not None:
            geometry = ",".join(
                f"{b.dispatch.blocks}x{b.dispatch.warps}/{b.combine.blocks}x{b.combine.warps}"
                for b in self.resolved.settings.buckets
            )
            text += f" family=ll geometry={geometry}"
            text += f" settings={self.resolved.source} ({self.resolved.reason})"
        return text


def choose_transport(
    wanted: str, shape: Shape, hosts: list[str] | None, on_gpu: bool
) -> tuple[str, str]:
    """The transport's name, and the reason. `hosts` has each rank's, or is None if no token has to
    leave its rank."""
    if hosts is None:
        if wanted not in ("auto", "local"):
            raise LoadError(
                f'"transport": "{wanted}" has nothing to carry: tokens are dispatched only with '
                "data parallelism and --enable-expert-parallel. Leave the option out."
            )
        return "local", "nothing is dispatched"
    if wanted == "local":
        raise LoadError(
            f'"transport": "local" cannot reach the experts of the other {len(hosts) - 1} '
            "rank(s). Leave the option out."
        )
    if wanted == "collective":
        return wanted, "requested"

    if not on_gpu:
        obstacle: str | None = "the ranks are on CPUs"
    elif len(set(hosts)) > 1:
        obstacle = f"the ranks are on {len(set(hosts))} hosts"
    else:
        obstacle = why_no_peer(shape, len(hosts))
    if obstacle is None:
        return "peer", "requested" if wanted == "peer" else f"{len(hosts)} ranks on one GPU host"
    if wanted == "peer":
        raise LoadError(f'"transport": "peer" cannot be used: {obstacle}. Use "auto".')
    return "collective", obstacle


def connect(
    options: Options,
    shape: Shape,
    device: torch.device,
    ranks: Ranks | None,
    local_experts: list[int],
    deadline: Deadline,
) -> Connection:
    """`ranks` is None where nothing is dispatched. `local_experts` are this rank's global ids."""
    hosts = None if ranks is None else ranks.share(_host())
    if ranks is not None:
        _agree(ranks, asdict(shape) | {"options": options})
        if options.wire == "bf16" and shape.dtype != torch.bfloat16:
            raise LoadError(
                f'"wire": "bf16" would round this model\'s {shape.dtype} activations. '
                'Use "auto", or --dtype bfloat16.'
            )
    name, reason = choose_transport(options.transport, shape, hosts, device.type == "cuda")
    if name != "peer" and options.geometry not in (None, Geometry()):
        raise LoadError(
            f'"geometry" is for the peer transport, and this load uses {name} ({reason}). '
            "Leave the option out."
        )
    if ranks is None:
        return Connection(LocalTransport(shape), reason)

    placement = ranks.share(local_experts)
    owners = _owners(placement, shape.num_experts)
    if name == "collective":
        return Connection(CollectiveTransport(shape, ranks.device_group, deadline), reason)

    key = Key(
        gpu=describe(device).name,
        transport=name,
        ranks=ranks.size,
        gpus_per_node=ranks.size,
        hidden=shape.hidden,
        topk=shape.topk,
        experts_per_rank=max(map(len, placement)),
        wire=_WIRES[shape.dtype],
        family="ll",
        capacity=shape.capacity,
    )
    resolved = resolve(key, global_table(), overrides=options.geometry)
    _agree(ranks, {"launch settings": resolved.settings})
    return Connection(
        connect_peers(shape, ranks, owners, resolved, deadline, device), reason, resolved
    )


def connect_peers(
    shape: Shape,
    ranks: Ranks,
    owners: list[int],
    resolved: Resolved,
    deadline: Deadline,
    device: torch.device,
) -> PeerTransport:
    """Maps every rank's arena into every other rank's process."""
    transport = ranks.together(
        lambda: PeerTransport(
            shape, ranks.rank, ranks.size, owners, resolved.settings, deadline, device
        ),
        "If memory ran out, lower --max-num-batched-tokens. If there is no code for this GPU, "
        "rebuild with its architecture in PYTORCH_ROCM_ARCH or TORCH_CUDA_ARCH_LIST.",
    )
    arena = transport.arena
    mend = (
        "The GPUs need peer access, and the ranks one IPC namespace. On ROCm, try the other value "
        'of HSA_ENABLE_IPC_MODE_LEGACY (0 or 1). Or set "transport": "collective".'
    )
    handles = ranks.share(ranks.together(arena.export, mend))

    def map_all() -> list[int]:
        return [
            arena.address if rank == ranks.rank else arena.map_peer(handle)
            for rank, handle in enumerate(handles)
        ]

    transport.link(ranks.together(map_all, mend))
    return transport


def _host() -> str:
    """Names repeat across machines, and containers of one machine share a boot id."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot_id.read_text().strip() if boot_id.exists() else ''}"


def _agree(ranks: Ranks, facts: dict[str, object]) -> None:
    first, *others = ranks.share(facts)
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs[name] != value:
                raise LoadError(
                    f"the ranks differ in {name}: {value} on rank 0, {theirs[name]} on rank "
                    f"{rank}. Start all of them with the same model, flags and versions."
                )


def _owners(placement: list[list[int]], num_experts: int) -> list[int]:
    held = sorted((expert, rank) for rank, experts in enumerate(placement) for expert in experts)
    if [expert for expert, _ in held] != list(range(num_experts)):
        raise LoadError(f"each of the {num_experts} experts must be on one rank, not {placement}.")
    return [rank for _, rank in held]
