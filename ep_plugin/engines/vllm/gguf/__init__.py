"""Serves a GGUF.

Importing this registers the format with vLLM. A front end does so only for a GGUF with the flag
on, and its workers when they unpickle their configuration, which holds a GgufConfig.
"""

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader

from ep_plugin.engines.vllm.compatibility import GGUF_FORMAT
from ep_plugin.engines.vllm.gguf.loader import GgufLoader
from ep_plugin.engines.vllm.gguf.quantization import GgufConfig

register_quantization_config(GGUF_FORMAT)(GgufConfig)
register_model_loader(GGUF_FORMAT)(GgufLoader)
