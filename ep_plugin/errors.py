"""The errors that are the plugin's own. Bad arguments to its functions raise ValueError."""


class LoadError(RuntimeError):
    """The plugin cannot serve this set-up correctly. The message names the cause and the fix."""

    def __str__(self) -> str:
        return f"ep-plugin: {super().__str__()}"


class RankLostError(RuntimeError):
    """Another rank did not answer in time, so the step has no result."""

    def __str__(self) -> str:
        return f"ep-plugin: {super().__str__()}"
