"""What a process of the engine is doing. The engine's hooks report their calls here, and the
heartbeat and the metrics read them."""

import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ep_plugin.health.messages import Call

CallKind = Literal[
    "step",  # it should end soon
    "wait",  # a step that only waits for the GPU, which may be waiting for other ranks
    "start-up",  # it may take as long as a load may, as a warm-up does
    "untimed",  # it may take any time, as reading a checkpoint does
]

_STEPS = ("step", "wait")
_COLLECTIVES = ("torch.distributed.", "ep_plugin.ranks")

_sampling = threading.Lock()


class _OpenCall(NamedTuple):
    place: str
    kind: CallKind
    thread: int


class Activity:
    """A thread that is in one of the modules `collectives` waits for other ranks."""

    def __init__(self, collectives: tuple[str, ...] = ()) -> None:
        self._collectives = (*_COLLECTIVES, *collectives)
        self._open: dict[int, _OpenCall] = {}  # by their numbers, so the outermost comes first
        self._numbers = count()
        self._work = 0

    @contextmanager
    def during(self, place: str, kind: CallKind) -> Iterator[None]:
        """For any thread."""
        number = next(self._numbers)
        self._open[number] = _OpenCall(place, kind, threading.get_ident())
        try:
            yield
        finally:
            del self._open[number]

    def run(
        self, place: str, kind: CallKind, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """For a hook around one of the engine's calls."""
        with self.during(place, kind):
            return call(*args, **kwargs)

    def note_work(self) -> None:
        """A call whose layers advance gets on, however long it is."""
        self._work += 1

    def current_step(self) -> tuple[int, ...] | None:
        """An engine whose requests all wait takes one empty step after another, so this tells the
        steps apart. It is None between them, and during a slow call."""
        calls = self._open.copy()
        return tuple(calls) if calls and all(c.kind in _STEPS for c in calls.values()) else None

    def is_slow(self) -> bool:
        """Whether it loads, warms up, profiles or moves weights, which can take minutes."""
        return any(call.kind not in _STEPS for call in self._open.copy().values())

    def current_call(self) -> Call | None:
        calls = self._open.copy()
        if not calls:
            return None
        progress = hash((self._work, *calls))
        must_end = any(call.kind != "untimed" for call in calls.values())
        found = []
        for thread, (line, waits) in self._locate({c.thread for c in calls.values()}).items():
            own = [call for call in reversed(calls.values()) if call.thread == thread]
            place = next((call for call in own if call.kind not in _STEPS), own[0]).place
            found.append(Call(place, line, progress, must_end, waits or own[0].kind == "wait"))
        # While one thread waits for the last step's result, another may be what holds it up.
        return min(found, key=lambda call: call.waits, default=None)

    def _locate(self, threads: set[int]) -> dict[int, tuple[str, bool]]:
        """Each thread's line of source, and whether it waits in a collective or for the GPU. No
        hook could tell these cheaply, and they decide only which rank a message calls late."""
        # Before Python 3.11.9, a collection inside _current_frames() can deadlock the interpreter.
        with _sampling:
            unsafe = sys.version_info < (3, 11, 9) and gc.isenabled()
            if unsafe:
                gc.disable()
            tops = sys._current_frames()
            if unsafe:
                gc.enable()
        # Left among them, this frame would hold them all in a cycle, and with them their tensors.
        del tops[threading.get_ident()]
        found = {}
        for thread in threads & tops.keys():
            top = tops[thread]
            code = top.f_code
            modules = (
                frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top)
            )
            in_collective = any(module.startswith(self._collectives) for module in modules)
            line = f"{code.co_name} ({Path(code.co_filename).name}:{top.f_lineno})"
            found[thread] = line, in_collective or code.co_name == "synchronize"
        return found
