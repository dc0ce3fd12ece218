"""Does to vLLM what a load does before it has a model, for `ep-plugin doctor`.

Other plugins run, and change the process, so this is for one that serves nothing.
"""

from ep_plugin.engines.vllm import register
from ep_plugin.engines.vllm.switch import register_layer
from ep_plugin.errors import LoadError
from ep_plugin.options import Options


def device_type() -> str:
    """ROCm's is "cuda" too. It is empty if vLLM has found no platform."""
    from vllm.platforms import current_platform

    return str(current_platform.device_type)


def attach() -> None:
    """Raises the LoadError that a load would, whatever vLLM's version number is."""
    from vllm.plugins import DEFAULT_PLUGINS_GROUP, load_plugins_by_group

    plugins = load_plugins_by_group(DEFAULT_PLUGINS_GROUP).values()
    if register not in plugins:
        raise LoadError(
            "vLLM's loader does not find the plugin, and would serve without it. Install ep-plugin "
            "again, and see that no other copy of it comes first on the PYTHONPATH."
        )
    for plugin in plugins:
        if plugin is not register:  # which only waits for an engine
            plugin()
    register_layer(Options(allow_untested=True))
