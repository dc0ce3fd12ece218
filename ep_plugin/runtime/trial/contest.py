"""One trial, on the rank that runs it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from ep_plugin.experts.synthetic import usable_bytes
from ep_plugin.experts.timing import Layer
from ep_plugin.ops.library import synchronize
from ep_plugin.runtime.trial.case import Case, Stopwatch
from ep_plugin.runtime.trial.contender import Contender, Failure, first_line
from ep_plugin.runtime.trial.verdict import Point, Verdict, is_faster, summary

TURNS = 9  # of each side. Its best counts, since whatever else uses the GPU only adds time


class Peer(NamedTuple):
    """The engine's experts, as the server would run them, on random weights."""

    name: str
    layer: Layer


# The peer, or why these kernels can never be compared.
OpenPeer = Callable[[], AbstractContextManager[Peer | str]]
Timer = Callable[[int], float]  # the microseconds of a call with so many rows


def run_trial(case: Case, device: torch.device, open_peer: OpenPeer) -> Verdict:
    """Whatever goes wrong, the engine's experts stay, and all memory is given back."""
    try:
        return _compare(case, device, open_peer)
    except Failure as failure:
        return Verdict(False, failure.cause, lasting=failure.lasting)
    except Exception as error:  # of any library. If it is no accident, the load meets it again
        return Verdict(False, f"the engine's could not be timed: {first_line(error)}", (), False)
    finally:
        usable_bytes(device)  # which empties torch's cache


def _compare(case: Case, device: torch.device, open_peer: OpenPeer) -> Verdict:
    if case.needed_bytes > (usable := usable_bytes(device)):
        raise Failure(
            f"measuring both needs {case.needed_bytes / 1e9:.1f} GB, and there is room for "
            f"{usable / 1e9:.1f} GB"
        )
    with Contender() as ours, open_peer() as peer:
        if isinstance(peer, str):
            return Verdict(False, peer)
        usable_bytes(device)  # frees any copy that repacking made, before ours make theirs
        ours.begin(case, device)
        # This has no deadline. It compiles what the server would, and AITER, if it were killed
        # meanwhile, would leave a lock behind for which every later process waits.
        theirs = Stopwatch(peer.layer, case.batches(device), case.graph_rows)
        synchronize(device)
        ours.wait_until_checked()
        points = take_turns(case.rows, ours.time, theirs.time)
        return Verdict(is_faster(points), summary(points, peer.name), points)


def take_turns(sizes: Sequence[int], ours: Timer, theirs: Timer) -> tuple[Point, ...]:
    """Each turn goes through all sizes, so that a busy moment cannot spoil all times of one."""
    times: dict[int, list[tuple[float, float]]] = {rows: [] for rows in sizes}
    for rows in list(sizes) * TURNS:
        times[rows].append((ours(rows), theirs(rows)))
    return tuple(Point(rows, *map(min, zip(*own, strict=True))) for rows, own in times.items())
