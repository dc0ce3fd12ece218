"""What INT4 and NVFP4 share: two codes a byte, low nibble first, and scales that are rearranged
into the records of ops/records.py."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ep_plugin.abi import GROUP_COLS
from ep_plugin.formats.base import WeightFormat, show
from ep_plugin.ops import records
from ep_plugin.tuning.settings import Tile

if TYPE_CHECKING:
    from torch import Tensor


class Nibbles(WeightFormat):
    unit_hint = "pass two codes in a byte, and the scales apart"

    @abstractmethod
    def pack_scales(self, scales: Tensor, cols: int, **extras: Tensor) -> Tensor:
        """A new tensor, which can be cut between panels along its second dimension."""

    @abstractmethod
    def check_unpacked(
        self, scales: Tensor | None, shape: list[int], data: Tensor, extras: dict[str, Tensor]
    ) -> None:
        """Of scales as a checkpoint has them."""

    def checked_scales(
        self, scales: Tensor | None, shape: list[int], data: Tensor, extras: dict[str, Tensor]
    ) -> Tensor:
        """Those that pack_scales() gave are used in place."""
        if scales is None or getattr(scales, "ndim", 0) != 4 or extras:
            self.check_unpacked(scales, shape, data, extras)
            assert scales is not None
            return self.pack_scales(scales.detach(), shape[2], **extras)
        if not records.fits(scales, self.name, *shape) or scales.device != data.device:
            raise ValueError(
                f"{show(scales)} is not the packed scales of {self.name} weights {shape} on "
                f"{data.device}; pass the checkpoint's scales, [experts, rows, groups]"
            )
        return records.by_step(scales)

    def tile_flaws(self, tile: Tile) -> Iterator[tuple[str, str]]:
        if tile.depth < GROUP_COLS:
            yield "depth", f"is {tile.depth}, and {self.name.upper()} needs at least {GROUP_COLS}"
