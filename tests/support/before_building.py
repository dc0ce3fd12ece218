"""Imports what a process of vLLM's needs to build a DeepSeek model, and loads no plugin."""

import gc
from importlib import import_module

for module in ("engine.arg_utils", "model_executor.models.deepseek_v2", "v1.worker.gpu_worker"):
    import_module(f"vllm.{module}")
gc.freeze()
