"""Keeps EPLB from mixing old and new weights while they are reloaded.

A move copies an expert from one rank's weights into a buffer, and later from there into another
rank's. If either rank reloads in between, or only one has reloaded so far, old weights overwrite
new ones. A reload cannot wait for the move to end: each engine gets it between two steps of its
own, while the others may be waiting for that engine in the next one. So reloads never wait, and the
ranks compare what they have loaded at the points where EPLB makes them meet anyway.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_ep_group

from ep_plugin.engines.vllm import patches

logger = logging.getLogger(__name__)

RETRY_STEPS = 32  # far more than lie between two engines that were sent the same request


class Loaded(NamedTuple):
    """What one rank has done to its weights since it started."""

    reloads: int  # that it was asked for; ranks with the same number have the same weights
    writes: int  # also by a program that calls a layer's loader itself
    unfinished: bool


class MoveGuard:
    """Attach it to an EplbState that has no model yet."""

    def __init__(self, state: Any, loaded: Callable[[], Loaded]) -> None:
        self._state, self._loaded = state, loaded
        self._before = Loaded(0, 0, False)  # when a rearrangement was last due
        self._reported: list[int] = []
        patches.EPLB_REARRANGE.wrap(self._rearrange, state)
        checking = _checking_arrivals(state.model_state_cls, self._any_rank_has_loaded)
        patches.EPLB_MODEL_STATE.replace(checking, state)

    def _rearrange(
        self, stock: Callable[..., Any], is_profile: bool = False, **arguments: Any
    ) -> Any:
        """Puts it off until the ranks have had the same reloads, and have stopped loading."""
        if is_profile or self._ranks_are_settled():
            return stock(is_profile, **arguments)
        interval = self._state.expert_rearrangement_step_interval
        self._state.expert_rearrangement_step = max(interval - RETRY_STEPS, 0)
        return None

    def _ranks_are_settled(self) -> bool:
        reloads, loading = self._compare()
        self._before = self._loaded()
        if loading or len(set(reloads)) == 1:
            return not loading
        if reloads != self._reported and get_ep_group().is_first_rank:
            logger.warning(
                "ep-plugin: EPLB moves no expert while the ranks may have different weights. They "
                "have been reloaded %s times. Reload the engines that are behind.",
                reloads,
            )
        self._reported = reloads
        return False

    def _any_rank_has_loaded(self) -> bool:
        return self._compare()[1]

    def _compare(self) -> tuple[list[int], bool]:
        """Each rank's reloads, and whether any has been loading. All ranks call this together."""
        group, now = get_ep_group(), self._loaded()
        shared = torch.zeros(group.world_size + 1, dtype=torch.int64, device="cpu")
        shared[group.rank_in_group] = now.reloads
        shared[-1] = now.unfinished or now != self._before
        *reloads, loading = group.cpu_all_reduce_(shared).tolist()
        return reloads, bool(loading)


def _checking_arrivals(stock: Any, are_stale: Callable[[], bool]) -> type:
    class ModelState(stock):
        def _move_to_workspace(self, ep_rank: int) -> None:
            """Drops a layer that was copied in the background. It then keeps its placement."""
            if not are_stale():
                super()._move_to_workspace(ep_rank)
                return
            result = self.pending_result  # type: ignore[has-type]
            if result.layer_idx == self.model.num_moe_layers - 1:
                self.rebalanced = False
            self.pending_result = None
            result.consumed_event.record()

    return ModelState
