from typing import Any

from vllm.config import CUDAGraphMode


class Lifecycle:
    def __init__(self, config: Any) -> None:
        on_gpu = config.device_config.device_type == "cuda"
        self.captures = on_gpu and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
