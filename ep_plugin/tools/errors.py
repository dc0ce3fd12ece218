"""How a command fails. Each message names the cause and the fix."""


class InputError(Exception):
    """The arguments cannot work."""


class RunError(Exception):
    """A rank failed, died or hung."""
