"""The one object to which the hooks on this process's worker and engine core report."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ep_plugin.engines.seam import Patch
from ep_plugin.engines.vllm.compatibility import COLLECTIVES
from ep_plugin.health.activity import Activity, CallKind

ACTIVITY = Activity(COLLECTIVES)


def report_calls(calls: Mapping[Patch, CallKind], on: object = None) -> None:
    for patch, kind in calls.items():
        patch.wrap(partial(_report, f"vLLM's {patch.name}", kind), on)


def _report(
    place: str, kind: CallKind, stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with ACTIVITY.during(place, kind):
        return stock(*args, **kwargs)
