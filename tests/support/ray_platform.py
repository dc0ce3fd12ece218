"""The tests' CPU platform. vLLM places workers with Ray only where a platform names a resource."""

from slim_cpu.platform import SlimCpu


class RayCpu(SlimCpu):
    ray_device_key = "GPU"
