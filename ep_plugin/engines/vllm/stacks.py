"""Where the threads of this process are, for what vLLM has no hook for."""

import gc
import inspect
import sys
import threading
import traceback
from types import FrameType

_sampling = threading.Lock()


def other_threads() -> list[list[FrameType]]:
    """The stack of each, innermost frame first."""
    # Before Python 3.11.9, a collection inside _current_frames() can deadlock the interpreter.
    with _sampling:
        unsafe = sys.version_info < (3, 11, 9) and gc.isenabled()
        if unsafe:
            gc.disable()
        innermost = sys._current_frames()
        if unsafe:
            gc.enable()
    # Left among them, this frame would hold them all in a cycle, and with them the steps' tensors.
    del innermost[threading.get_ident()]
    return [[frame for frame, _ in traceback.walk_stack(top)] for top in innermost.values()]


def caller(name: str) -> FrameType | None:
    """This thread's innermost frame of that name."""
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame for frame in stack if name_of(frame) == name), None)


def name_of(frame: FrameType) -> str:
    """As module:qualified name."""
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"
