"""Other people's words, made fit for a terminal or a log."""


def printable(text: str) -> str:
    """On one line, with control characters spelled out as Python does."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
