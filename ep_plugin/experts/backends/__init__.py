"""The kernel families, one in each file, and the list that chooses. Asking needs no torch."""

from importlib import import_module
from math import floor

from ep_plugin.experts.backends.base import Backend, Batch, Problem
from ep_plugin.metrics.routes import Route, add_routes

__all__ = ["Backend", "Batch", "Problem", "register"]

BACKENDS: list[Backend] = []  # the first that takes a call runs it


def register(backend: Backend, first: bool = True) -> None:
    """Adds a back end, to be asked before all others or after them."""
    if any(other.name == backend.name for other in BACKENDS):
        raise ValueError(f"there is a back end named {backend.name!r} already")
    add_routes(backend.routes)
    BACKENDS.insert(0 if first else len(BACKENDS), backend)


def choose(problem: Problem, batch: Batch) -> tuple[Backend, Route]:
    """Raises ValueError, with the reason of each, if no back end takes the call."""
    reasons = []
    for backend in BACKENDS:
        if backend.formats is not None and not backend.formats.issuperset(problem.formats):
            reasons.append("it has no code for them")
        elif problem.one_matrix and not backend.has_mul_mat_id:
            reasons.append("it runs only whole layers")
        elif problem.has_homes and not backend.takes_homes:
            reasons.append("it sends no results to other ranks")
        elif reason := backend.why_not(problem, batch):
            reasons.append(reason)
        else:
            return backend, backend.route(problem, batch)
    each = "; ".join(f"{b.name}: {reason}" for b, reason in zip(BACKENDS, reasons, strict=True))
    formats = "+".join(dict.fromkeys(problem.formats))
    raise ValueError(
        f"no back end takes {batch.tokens} token(s) for {formats} weights on {problem.gpu.arch} "
        f"({each}). Use another format, or the CPU."
    )


def why_no_tiles(problem: Problem) -> str | None:
    """Why a profile's tiles change nothing, from one token to very many; or None if they do."""
    reasons = [choose(problem, Batch(1 << n, 1, 64))[0].no_tiles for n in range(20)]
    return reasons[-1] if all(reasons) else None


def token_counts_for_every_kernel(topk: int, num_experts: int, max_tokens: int) -> list[int]:
    """The fewest tokens past each limit at which the back end or its launch can change."""
    limits = {limit for backend in BACKENDS for limit in backend.token_limits(topk, num_experts)}
    return sorted({floor(limit) + 1 for limit in (0, *limits) if limit < max_tokens})


for _file in ("reference", "decode", "wgmma", "q8", "tiled"):
    for _backend in import_module(f"{__name__}.{_file}").BACKENDS:
        register(_backend, first=False)
