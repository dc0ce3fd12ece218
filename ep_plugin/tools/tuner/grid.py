"""Candidates that a user spells out: the `geometry` option, with lists where it has numbers."""

from itertools import product
from typing import Annotated

import msgspec

from ep_plugin.errors import InputError
from ep_plugin.options import Launch, Positive
from ep_plugin.tools.tuner.evidence import KernelConfig

Values = Positive | Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1)] | None


class PhaseGrid(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    blocks: Values = None
    rdma_blocks: Values = None
    warps: Values = None

    def around(self, reference: Launch) -> list[Launch]:
        names = self.__struct_fields__
        axes = [_axis(getattr(self, name), getattr(reference, name)) for name in names]
        return [Launch(**dict(zip(names, values, strict=True))) for values in product(*axes)]


class Grid(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    num_qp: Values = None
    dispatch: PhaseGrid = PhaseGrid()
    combine: PhaseGrid = PhaseGrid()

    @property
    def needs_rdma(self) -> bool:
        return bool(self.num_qp or self.dispatch.rdma_blocks or self.combine.rdma_blocks)

    @property
    def size(self) -> int:
        return len(self.around(KernelConfig(Launch(), Launch())))

    def around(self, reference: KernelConfig) -> list[KernelConfig]:
        """Every combination. A field that is left out keeps the reference's value."""
        bucket = reference.bucket()
        phases = self.dispatch.around(bucket.dispatch), self.combine.around(bucket.combine)
        return [
            KernelConfig(*values) for values in product(*phases, _axis(self.num_qp, bucket.num_qp))
        ]


def parse_grid(text: str, option: str) -> Grid:
    try:
        return msgspec.json.decode(text, type=Grid)
    except msgspec.DecodeError as error:
        blocks = "[16, 32]" if option == "--grid" else "32"
        raise InputError(
            f"{option} cannot be read ({error}). It has num_qp, and dispatch and combine with "
            f'blocks, rdma_blocks and warps: \'{{"dispatch": {{"blocks": {blocks}}}}}\'.'
        ) from None


def _axis(given: int | tuple[int, ...] | None, reference: int | None) -> list[int | None]:
    return list(dict.fromkeys(given)) if isinstance(given, tuple) else [given or reference]
