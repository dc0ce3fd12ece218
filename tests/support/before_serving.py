"""For servers on the CPU: imports what `vllm serve` imports before it loads any plugin."""

from importlib import import_module

import torch
from vllm.utils import network_utils

# On the CPU the workers are forks, which hold the server's port. vLLM looks up such processes for a
# warning as it shuts down, and fails if one of them ends just then.
network_utils.find_process_using_port = lambda port: None

# These servers run eagerly, yet each worker would compile a few small kernels of vLLM's sampler.
torch.compiler.set_stance("force_eager")

for command in ("benchmark.main", "launch", "openai", "run_batch", "serve"):
    import_module(f"vllm.entrypoints.cli.{command}")
