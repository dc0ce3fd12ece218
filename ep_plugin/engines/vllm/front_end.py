"""Steps in where vLLM makes an engine's configuration: to read a GGUF, and to export metrics.

No hook of vLLM's sees both the flag and the model's path that early, so this wraps one method of
EngineArgs. vllm-gguf-plugin wraps one that it calls, and then finds a folder and leaves it alone.
"""

import re
import sys
from functools import wraps
from pathlib import Path
from typing import Any

from ep_plugin.engines.vllm import seam
from ep_plugin.engines.vllm.export import export_metrics
from ep_plugin.options import read_options

# vllm-gguf-plugin would download "repo:Q4_K_M", and only then fail to load it.
_GGUF_NAME = re.compile(r"(\.gguf|:(\w+-)*I?Q\d\w*)$")


def watch_front_end() -> None:
    engine_args = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    stock = getattr(engine_args, "create_engine_config", None)
    if engine_args is None or stock is None:  # not a front end
        return

    @wraps(stock)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = read_options(self.additional_config)
        if options is not None and _is_gguf(self.model):
            arguments = seam.import_gguf_arguments(options)
            config = arguments.configure(self, lambda changed: stock(changed, *args, **kwargs))
        else:
            config = stock(self, *args, **kwargs)
        if options is not None and options.metrics_settings.enabled:
            export_metrics(config, options.metrics_settings)
        return config

    engine_args.create_engine_config = create_engine_config


def _is_gguf(model: object) -> bool:
    path = Path(str(model))
    try:
        with path.open("rb") as file:
            return path.suffix == ".gguf" or file.read(4) == b"GGUF"
    except OSError:
        return bool(_GGUF_NAME.search(path.name)) and not path.is_dir()
