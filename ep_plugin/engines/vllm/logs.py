"""Sends the plugin's log where vLLM's goes."""

import logging


def log_as_vllm_does() -> None:
    """vLLM configures only its own loggers, so our lines would not be shown."""
    ours, theirs = logging.getLogger("ep_plugin"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.setLevel(theirs.level)
        ours.propagate = False
        for handler in theirs.handlers:
            ours.addHandler(handler)
