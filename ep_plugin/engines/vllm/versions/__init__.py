"""The tested releases of vLLM, and all that differs between them.

A difference is told by what vLLM's code has, because a nightly build's number does not say.
"""

SERIES = ("0.35", "0.36")
