"""The plugin's own errors, each of which names the cause and the fix. Bad arguments to its
functions raise ValueError."""

# As the GPU drivers, their BLAS libraries and torch's allocator for the CPU put it.
_NO_MEMORY = ("out of memory", "BLAS_STATUS_ALLOC_FAILED", "can't allocate memory")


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


class Inconclusive(RunError):
    """Memory or time ran out. That says nothing of the kernels, as the machine may be busy."""


def lacks_memory(problem: Exception | str) -> bool:
    """Only Python and torch's GPU allocator have a class for it. Others raise RuntimeError."""
    if isinstance(problem, MemoryError) or type(problem).__name__ == "OutOfMemoryError":
        return True
    cause = str(problem).strip().partition("\n")[0]
    return any(words in cause for words in _NO_MEMORY)
