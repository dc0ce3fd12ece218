"""The vLLM back end.

vLLM only logs a failed import of a plugin and then serves its own kernels, so this module imports
nothing until it is called.
"""

_registered = False


def register() -> None:
    """The `vllm.general_plugins` entry point. Every process runs it, before the flag is read."""
    global _registered
    if _registered:
        return
    _registered = True

    from ep_plugin.engines.vllm import hooks
    from ep_plugin.engines.vllm.switch import Switch
    from ep_plugin.metrics import directory

    Switch().install()
    hooks.install()
    directory.reserve()
