"""Takes a profile's tiles to a layer's experts, once they have compiled and passed the check."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ep_plugin.errors import LoadError
from ep_plugin.experts import Experts, wgmma
from ep_plugin.experts.engine import EngineExperts
from ep_plugin.experts.tilings import Tuned
from ep_plugin.experts.traits import AnyExperts, traits
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.planning.experts import why_no_tiles
from ep_plugin.runtime.self_check import self_check
from ep_plugin.transports import Transport
from ep_plugin.tuning.profile_use import ExpertKey, TileSpan


def expert_key(experts: AnyExperts) -> ExpertKey:
    known = traits(experts)
    return ExpertKey(experts.num_global, known.inner, known.format)


def why_tiles_go_unused(experts: AnyExperts, dtype: torch.dtype) -> str | None:
    if isinstance(experts, EngineExperts):
        return "vLLM's experts run"
    return why_no_tiles(experts.format, experts.gate.device_info, wgmma.fits(experts, dtype))


def as_tuned(span: TileSpan, num_ranks: int) -> Tuned:
    """A step gives the experts ranks x bound rows."""
    return Tuned.of(num_ranks * span.min_tokens, num_ranks * span.max_tokens, span.tiles)


def prove_tiles(
    index: int,
    experts: Experts,
    spans: Sequence[TileSpan],
    transport: Transport,
    ranks: Ranks | None,
    file: Path,
) -> None:
    """All ranks call this. Each set of tiles takes every step in turn, so that a failure can name
    its field."""
    shape = transport.shape
    max_rows = shape.capacity * (1 if ranks is None else ranks.size)
    for span in {span.tiles: span for span in spans}.values():
        alone = replace(experts, tuned=(Tuned.of(1, max_rows, span.tiles),))
        compile_tiles = partial(_compile, alone, transport, max_rows)
        try:
            if ranks is None:
                compile_tiles()
            else:
                ranks.together(compile_tiles, "")
            self_check(index, alone, transport, ranks)
        except LoadError as error:
            raise LoadError(
                f"profile {file}: `{span.field}` cannot be used here. Tune again on this GPU, or "
                f"remove that range. With those tiles, {error.args[0]}"
            ) from None


def _compile(experts: Experts, transport: Transport, max_rows: int) -> None:
    shape = transport.shape
    try:
        experts.compile(shape.dtype, shape.topk, max_rows, transport.buffers())
    except Exception as error:  # Triton's have no common class, and it may not be installed
        raise LoadError(f"the kernels do not compile ({type(error).__name__}: {error})") from None
