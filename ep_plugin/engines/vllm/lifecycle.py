"""Whether a worker is still starting, which vLLM does not tell a plugin."""

from typing import Any

from vllm.config import CUDAGraphMode
from vllm.utils import jit_monitor
from vllm.v1.worker import workspace


class Lifecycle:
    def __init__(self, config: Any) -> None:
        on_gpu = config.device_config.device_type == "cuda"
        self._warms_up = on_gpu and config.kernel_config.enable_jit_warmup
        self._captures = on_gpu and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        self._saw_requests = False

    def note_step(self, context: Any) -> None:
        self._saw_requests |= context.attn_metadata is not None  # the profiling run has none

    def is_serving(self) -> bool:
        """For any thread. Under graph replay our Python never runs, so this looks for the last
        thing that the worker does in each way of starting."""
        if self._warms_up:
            return bool(jit_monitor.is_active())
        if self._captures:
            ready = workspace.is_workspace_manager_initialized()
            return bool(ready and workspace.current_workspace_manager().is_locked())
        return self._saw_requests
