"""Steps in where vLLM makes an engine's configuration: to read a GGUF, to export metrics, and to
see why a server ends.

No hook of vLLM's sees both the flag and the model's path that early, so this wraps one method of
EngineArgs. vllm-gguf-plugin wraps one that it calls, and then finds a folder and leaves it alone.
"""

import sys
from functools import wraps
from pathlib import Path
from typing import Any

from ep_plugin.checkpoints.gguf.paths import is_gguf
from ep_plugin.engines.vllm import compatibility
from ep_plugin.engines.vllm.export import export_metrics
from ep_plugin.engines.vllm.server_exit import watch_server_process
from ep_plugin.runtime.flag import read_options


def watch_front_end() -> None:
    engine_args = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    stock = getattr(engine_args, "create_engine_config", None)
    if engine_args is None or stock is None:  # not a front end
        return

    @wraps(stock)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = read_options(self.additional_config)
        if options is not None and is_gguf(Path(str(self.model))):
            arguments = compatibility.import_gguf_arguments(options)
            config = arguments.configure(self, lambda changed: stock(changed, *args, **kwargs))
        else:
            config = stock(self, *args, **kwargs)
        if options is not None and options.metrics_settings.enabled:
            export_metrics(config, options.metrics_settings)
        watch_server_process()
        return config

    engine_args.create_engine_config = create_engine_config
