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

    from ep_plugin.engines.vllm.core_watch import watch_engine_cores
    from ep_plugin.engines.vllm.export import watch_ray_executors
    from ep_plugin.engines.vllm.front_end import watch_front_end
    from ep_plugin.engines.vllm.server_exit import watch_serve_command
    from ep_plugin.engines.vllm.switch import Switch
    from ep_plugin.metrics import directory

    Switch().install()
    watch_front_end()
    watch_serve_command()
    watch_engine_cores()
    watch_ray_executors()
    directory.reserve()
