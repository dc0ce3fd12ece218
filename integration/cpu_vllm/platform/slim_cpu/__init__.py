"""A vLLM platform plugin. It is installed only where vLLM is to run on the CPU."""


def detect() -> str:
    return "slim_cpu.platform.SlimCpu"
