"""`ep-plugin profiles audit`: judges saved trials again."""


def audit() -> None:
    """Judge a CSV of trials by the four gates."""
    raise NotImplementedError
