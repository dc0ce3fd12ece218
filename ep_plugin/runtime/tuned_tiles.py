"""Takes a profile's tiles to a layer's experts, once they have compiled and passed the check."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ep_plugin.errors import LoadError
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.self_check import self_check
from ep_plugin.transports.base import Transport
from ep_plugin.tuning.settings import TileSpan
from ep_plugin.wording import NEUTRAL, Wording


def in_rows(span: TileSpan, num_ranks: int) -> TileSpan:
    """A step gives the experts ranks x bound rows."""
    least, most = num_ranks * span.min_tokens, num_ranks * span.max_tokens
    return replace(span, min_tokens=least, max_tokens=most)


def prove_tiles(
    index: int,
    experts: AnyExperts,
    spans: Sequence[TileSpan],
    transport: Transport,
    ranks: Ranks | None,
    file: Path,
    wording: Wording = NEUTRAL,
) -> None:
    """All ranks call this. Each set of tiles takes every step in turn, so that a failure can name
    its field."""
    shape = transport.shape
    max_rows = shape.capacity * (1 if ranks is None else ranks.size)
    for span in {span.tiles: span for span in spans}.values():
        alone = experts.with_tiles([TileSpan(1, max_rows, span.tiles)])
        compile_tiles = partial(_compile, alone, transport, max_rows)
        try:
            if ranks is None:
                compile_tiles()
            else:
                ranks.together(compile_tiles, "")
            self_check(index, alone, transport, ranks, wording=wording)
        except LoadError as error:
            raise LoadError(
                f"profile {file}: `{span.field}` cannot be used here. Tune again on this GPU, or "
                f"remove that range. With those tiles, {error.args[0]}"
            ) from None


def _compile(experts: AnyExperts, transport: Transport, max_rows: int) -> None:
    shape = transport.shape
    try:
        experts.compile(shape.dtype, shape.topk, max_rows, transport.buffers())
    except Exception as error:  # Triton's have no common class, and it may not be installed
        raise LoadError(f"the kernels do not compile ({type(error).__name__}: {error})") from None
