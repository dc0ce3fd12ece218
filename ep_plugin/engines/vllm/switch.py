"""Reads the flag when vLLM starts to build a model, and sees that it takes effect.

The flag cannot be read when plugins register, and a changed vLLM might never construct our layer.
So this listens on torch's own hooks, which do not depend on vLLM. With the flag off it registers
nothing with vLLM, and imports none of its MoE code.
"""

import sys
from pkgutil import resolve_name
from typing import Any

from torch import nn
from torch.nn.modules import module as hooks
from torch.utils.hooks import RemovableHandle

from ep_plugin.engines.vllm import compatibility, patches
from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.runtime.flag import read_options

_FIX = "Serve a DeepSeek V2, V3, R1 or V4 model, or leave the ep_plugin flag out."


def register_layer(options: Options) -> type:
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
    return RoutedExperts


class Switch:
    _ours: type  # our layer, once the flag has been on

    def __init__(self) -> None:
        self._config: Any = None  # the last one seen
        self._on = False
        self._took_over = False
        self._backstop: RemovableHandle | None = None

    def install(self) -> None:
        hooks.register_module_module_registration_hook(self._on_submodule)

    def _on_submodule(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        config = _current_config()
        if config is None:
            return
        if config is not self._config:
            self._start(config)
        if not self._on:
            return
        if isinstance(child, self._ours):
            self._took_over = True
            self._remove_backstop()
        elif isinstance(child, resolve_name(compatibility.ROUTED_EXPERTS)):
            raise LoadError(
                f"this model builds its experts with {type(child).__module__}."
                f"{type(child).__name__}, which the plugin cannot take over. {_FIX}"
            )
        elif name == "logits_processor":  # models add it after their layers
            self._require_takeover()

    def _start(self, config: Any) -> None:
        options = read_options(getattr(config, "additional_config", None))
        self._remove_backstop()
        # A draft model follows its target with a copy of the configuration, and may be dense.
        self._took_over = self._took_over and compatibility.same_engine(config, self._config)
        if options is not None and not self._took_over:
            with compatibility.known_vllm(options):
                from ep_plugin.engines.vllm import support

                support.check_engine(config)
            self._ours = register_layer(options)
            self._backstop = hooks.register_module_forward_pre_hook(self._on_forward)
        self._config, self._on = config, options is not None

    def _on_forward(self, module: nn.Module, args: object) -> None:
        """For models with no logits processor: they are stopped in vLLM's first, profiling run."""
        if resolve_name("vllm.forward_context:is_forward_context_available")():
            self._require_takeover()

    def _require_takeover(self) -> None:
        self._remove_backstop()
        if not self._took_over:
            raise LoadError(f"the flag is on, but it took over no MoE layer. {_FIX}")

    def _remove_backstop(self) -> None:
        if self._backstop is not None:
            self._backstop.remove()
            self._backstop = None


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
