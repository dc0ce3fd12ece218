"""The plugin's own errors, each of which names the cause and the fix. Bad arguments to its
functions raise ValueError."""


class _InAnEngine(RuntimeError):
    def __str__(self) -> str:
        return f"ep-plugin: {super().__str__()}"


class LoadError(_InAnEngine):
    """The plugin cannot serve this set-up correctly."""


class WrongResult(LoadError):
    """A self-check has failed."""


class RankLostError(_InAnEngine):
    """Another rank did not answer in time, so the step has no result."""


class InputError(Exception):
    """A command's arguments cannot work."""


class RunError(Exception):
    """A command's rank failed, died or hung."""


class MemoryRanOut(RunError):
    """Which says nothing of the kernels, as another program may have had the memory."""
