"""Whether a worker is still starting, which vLLM does not tell a plugin."""

import inspect
import traceback
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.utils import jit_monitor
from vllm.v1.worker import workspace

from ep_plugin.engines.vllm.seam import SERVING_CALLS, STARTING_CALLS


class Lifecycle:
    def __init__(self, config: Any) -> None:
        on_gpu = config.device_config.device_type == "cuda"
        self._warms_up = on_gpu and config.kernel_config.enable_jit_warmup
        self.captures = on_gpu and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        self._has_served = False

    def note_step(self) -> None:
        """Warm-up steps look like requests, so only their callers tell them apart."""
        if not (self._has_served or self._warms_up):
            stack = traceback.walk_stack(inspect.currentframe())
            callers = {frame.f_code.co_name for frame, _ in stack}
            self._has_served = bool(callers & SERVING_CALLS) and not callers & STARTING_CALLS

    def is_serving(self) -> bool:
        """For any thread. Under graph replay our Python never runs, so this looks for the last
        thing that the worker does in each way of starting."""
        if self._warms_up:
            return bool(jit_monitor.is_active())
        if self.captures and not self._has_served:  # vLLM may still turn graphs off
            ready = workspace.is_workspace_manager_initialized()
            return bool(ready and workspace.current_workspace_manager().is_locked())
        return self._has_served
