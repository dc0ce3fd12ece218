"""A process that runs cases, and how it is ended with all that it has started."""

import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Collection, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name

from ep_plugin.errors import InputError, RunError, lacks_memory
from ep_plugin.tools.child import Child
from ep_plugin.tools.report.work import Answer, Cases, Context, Step

GRACE_S, REAP_S = 2.0, 1.0
_LAST_LINES, _LAST_BYTES = 4, 1200


class Worker:
    """It is sent a step's index, a case's name and a Context, and gives an Answer. Without a name
    it lists the step's cases."""

    def __init__(self, steps: Sequence[Step], gpu: int | None, folder: Path) -> None:
        self.gpu = gpu
        self._log = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._start = 0
        self.child = Child(partial(_serve, steps, folder), self._log.fileno())

    def send(self, index: int, case: str | None, context: Context) -> None:
        self._start = os.fstat(self._log.fileno()).st_size
        self.child.pipe.send((index, case, context))

    def output(self) -> str:
        """The end of what it has printed since it was last sent work, in whole lines."""
        start = max(self._start, os.fstat(self._log.fileno()).st_size - _LAST_BYTES)
        lines = os.pread(self._log.fileno(), _LAST_BYTES, start).decode(errors="replace")
        whole = lines.splitlines()[start > self._start :]
        return "\n".join([line for line in whole if line.strip()][-_LAST_LINES:])

    @staticmethod
    def end(workers: Collection["Worker"]) -> None:
        """They may clean up first: a build that is killed leaves a lock file, for which older
        releases of AITER wait for ever."""
        for worker in workers:
            worker.child.kill(signal.SIGTERM)
        until = time.monotonic() + GRACE_S
        for worker in workers:
            worker.child.wait_for_end(until)
        for worker in workers:
            worker.child.kill()
        until = time.monotonic() + REAP_S
        for worker in workers:
            worker.child.reap(until)
            worker._log.close()


def _serve(steps: Sequence[Step], folder: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # On a fault, ROCm would write all of the GPU's memory to a file.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["HSA_DISABLE_COREDUMP_ON_EXCEPTION"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    listed: dict[int, Cases] = {}
    while True:
        index, case, context = pipe.recv()
        try:
            if index not in listed:
                listed.clear()
                list_cases = resolve_name(f"{__package__}.{steps[index].cases}")
                listed[index] = list_cases(context, *steps[index].arguments)
            reply = list(listed[index]) if case is None else listed[index][case]()
        except InputError as error:
            reply = Answer(str(error), "skipped")
        except RunError as error:
            reply = Answer(str(error), "failed")
        except Exception as error:
            reply = Answer(_explain(error), "left out" if lacks_memory(error) else "failed")
        pipe.send(reply)


def _explain(error: Exception) -> str:
    """With the last line of the plugin's that it passed. Triton says the cause at its end."""
    package = Path(__file__).parents[2]
    frames = traceback.extract_tb(error.__traceback__)
    *_, frame = (frame for frame in frames if Path(frame.filename).is_relative_to(package))
    lines = str(error).strip().splitlines()
    cause = " ... ".join(dict.fromkeys(line.strip() for line in lines[:1] + lines[-1:]))
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {cause}"
