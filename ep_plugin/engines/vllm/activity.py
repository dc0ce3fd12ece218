"""The one object to which the hooks on this process's worker and engine core report."""

from collections.abc import Mapping
from functools import partial

from ep_plugin.engines.seam import Patch
from ep_plugin.engines.vllm.compatibility import COLLECTIVES
from ep_plugin.health.activity import Activity, CallKind

ACTIVITY = Activity(COLLECTIVES)


def report_calls(calls: Mapping[Patch, CallKind], on: object = None) -> None:
    for patch, kind in calls.items():
        patch.wrap(partial(ACTIVITY.run, f"vLLM's {patch.name}", kind), on)
