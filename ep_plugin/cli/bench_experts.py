"""`ep-plugin bench experts`: its options, their defaults, and its report."""


def experts() -> None:
    """Time one rank's experts."""
    raise NotImplementedError
