"""Tells what a worker or an engine core is doing. vLLM has no hook for that, and under graph replay
our Python never runs, so this samples the threads' stacks."""

from pathlib import Path
from types import FrameType

from ep_plugin.engines.vllm import compatibility
from ep_plugin.engines.vllm.stacks import name_of, other_threads
from ep_plugin.health.messages import Call

Stack = list[FrameType]

# Our own part of a load, in which a rank compiles, checks itself and meets the others.
_SET_UP_FRAMES = {
    "ep_plugin.engines.vllm.runtime:Runtime.check_profile",
    "ep_plugin.engines.vllm.runtime:Runtime.add_layer",
    "ep_plugin.health.heartbeat:Heartbeat.__init__",
}
_UNTIMED_FRAMES = {
    *compatibility.SLOW_FRAMES,
    *compatibility.SHUTDOWN_FRAMES,
    compatibility.LOAD_FRAME,
}
# A sample holds the GIL, so most frames are passed over by this alone.
_FUNCTIONS = compatibility.STARTING_CALLS | {
    name.rpartition(".")[2]
    for name in (*compatibility.STEP_FRAMES, *_SET_UP_FRAMES, *_UNTIMED_FRAMES)
}
_WAITING_MODULES = (
    "torch.distributed.",
    "vllm.distributed.device_communicators.",
    "vllm.distributed.eplb.eplb_communicator",
    "vllm.distributed.parallel_state",
    "vllm.distributed.stateless_coordinator",
    "vllm.distributed.utils",
    "ep_plugin.ranks",
)


class Activity:
    """For one thread. The last sample's findings are its attributes."""

    def __init__(self) -> None:
        self.is_slow = False  # it loads, warms up, profiles or moves weights, which takes minutes
        self.is_shutting_down = False
        # It holds the frames, since the next step's would reuse their ids.
        self._mark: tuple[list[FrameType], object] = ([], None)
        self._progress = 0

    def sample(self, work: object = None) -> Call | None:
        """A call gets on when its frames are new, or when `work` has changed."""
        found = [(stack, calls) for stack in other_threads() if (calls := _known_calls(stack))]
        frames = [frame for _, calls in found for frame in calls]
        self.is_shutting_down = any(
            name_of(frame) in compatibility.SHUTDOWN_FRAMES for frame in frames
        )
        self.is_slow = any(name_of(frame) not in compatibility.STEP_FRAMES for frame in frames)
        self._progress += self._mark != (frames, work)
        self._mark = (frames, work)
        if not found:
            return None
        # While one thread waits for the last step's result, another may be what holds it up.
        stack, calls = min(found, key=lambda one: _waits(one[0]))
        call = next(
            (frame for frame in calls if name_of(frame) not in compatibility.STEP_FRAMES), calls[0]
        )
        ours, code = name_of(call) in _SET_UP_FRAMES, stack[0].f_code
        return Call(
            place="the plugin's set-up" if ours else f"vLLM's {call.f_code.co_name}",
            line=f"{code.co_name} ({Path(code.co_filename).name}:{stack[0].f_lineno})",
            progress=self._progress,
            must_end=any(_must_end(frame) for frame in frames),
            waits=_waits(stack),
        )


def current_step() -> frozenset[FrameType] | None:
    """The steps that other threads are in and that should end soon. A core whose requests all wait
    takes one empty step after another, so it matters whether they are the same ones."""
    frames = [frame for stack in other_threads() for frame in stack]
    if any(name_of(frame) in compatibility.SLOW_FRAMES for frame in frames):
        return None
    return (
        frozenset(frame for frame in frames if name_of(frame) in compatibility.STEP_FRAMES) or None
    )


def _known_calls(stack: Stack) -> Stack:
    named = (frame for frame in stack if frame.f_code.co_name in _FUNCTIONS)
    return [frame for frame in named if _must_end(frame) or name_of(frame) in _UNTIMED_FRAMES]


def _must_end(frame: FrameType) -> bool:
    name = name_of(frame)
    starts = frame.f_code.co_name in compatibility.STARTING_CALLS and "Worker." in name
    return starts or name in compatibility.STEP_FRAMES or name in _SET_UP_FRAMES


def _waits(stack: Stack) -> bool:
    """In a collective, or for the GPU, which may be in one."""
    return stack[0].f_code.co_name in ("synchronize", "get_output") or any(
        name_of(frame).startswith(_WAITING_MODULES) for frame in stack
    )
