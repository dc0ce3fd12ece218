"""Reads the flag when vLLM starts to build a model, and finds the layers that stay vLLM's.

The flag cannot be read when plugins register, and a model with its own class of experts never
constructs ours. So this listens on torch's own hooks, which do not depend on vLLM. With the flag
off it registers nothing with vLLM, and imports none of its MoE code.
"""

import sys
from pkgutil import resolve_name
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.nn.modules import module as hooks

from ep_plugin.engines.vllm import compatibility, patches
from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.runtime.flag import read_options


def register_layer(options: Options) -> None:
    """From here on vLLM builds our RoutedExperts, which defers to its own where the flag is off."""
    with compatibility.known_vllm(options):
        from vllm.model_executor.custom_op import op_registry_oot

        from ep_plugin.engines.vllm.padding import load_draft
        from ep_plugin.engines.vllm.routed_experts import RoutedExperts

    holder = op_registry_oot.get("RoutedExperts")
    if holder is None:
        RoutedExperts.register_oot(RoutedExperts, name="RoutedExperts")
    elif holder is not RoutedExperts:
        raise LoadError(
            f"{holder.__module__} has replaced vLLM's RoutedExperts already. Use one of the two "
            "plugins: VLLM_PLUGINS chooses which ones load."
        )
    patches.LOAD_DRAFT.wrap(load_draft)


class Switch:
    def __init__(self) -> None:
        self._config: Any = None  # the last one seen
        self._options: Options | None = None
        self._seen: WeakSet[nn.Module] = WeakSet()

    def install(self) -> None:
        hooks.register_module_module_registration_hook(self._on_submodule)

    def _on_submodule(self, parent: nn.Module, name: str, child: Any) -> None:
        config = _current_config()
        if config is None:
            return
        if config is not self._config:
            self._start(config)
        if self._options is None or not isinstance(
            child, resolve_name(compatibility.ROUTED_EXPERTS)
        ):
            return
        from ep_plugin.engines.vllm.kept import Kept, why_kept

        if (reason := why_kept(child)) and child not in self._seen:
            self._seen.add(child)
            Kept(config, self._options, child, reason)

    def _start(self, config: Any) -> None:
        options = read_options(getattr(config, "additional_config", None))
        # A draft model follows its target with a copy of the configuration, and may be dense.
        is_draft = self._options is not None and compatibility.same_engine(config, self._config)
        if options is not None and not is_draft:
            with compatibility.known_vllm(options):
                from ep_plugin.engines.vllm import parts, support

                support.check_engine(config)
                parts.check_options(config, options)
            register_layer(options)
        self._config, self._options = config, options


def _current_config() -> Any:
    """vLLM's current configuration, or None. It must not fail on any version of vLLM."""
    module = sys.modules.get("vllm.config")
    for name in ("get_current_vllm_config_or_none", "get_current_vllm_config"):
        if getter := getattr(module, name, None):
            try:
                return getter()
            except (AssertionError, RuntimeError):  # how the second one says that there is none
                return None
    return None
