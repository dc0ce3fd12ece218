"""The architectures that can be read, one in each file, and their registry."""

from ep_plugin.checkpoints.gguf.architectures.deepseek import DEEPSEEK2
from ep_plugin.checkpoints.gguf.architectures.deepseek_v4 import DEEPSEEK4
from ep_plugin.checkpoints.gguf.architectures.deepseek_v32 import DEEPSEEK32
from ep_plugin.checkpoints.gguf.architectures.glm import GLM4MOE
from ep_plugin.checkpoints.gguf.architectures.granite import GRANITEMOE
from ep_plugin.checkpoints.gguf.architectures.qwen import QWEN3MOE
from ep_plugin.checkpoints.gguf.architectures.table import Architecture
from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.errors import FileError, brief

ARCHITECTURES = {
    each.name: each for each in (DEEPSEEK2, DEEPSEEK32, DEEPSEEK4, GLM4MOE, GRANITEMOE, QWEN3MOE)
}


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    found = checkpoint.metadata.get("general.architecture")
    if not (isinstance(found, str) and found in ARCHITECTURES):
        raise FileError(
            f"the GGUF's architecture is {brief(found)}, not one of {', '.join(ARCHITECTURES)}. "
            "Serve a model of one of those, or leave the ep_plugin flag out."
        )
    if "prism.hadamard.version" in checkpoint.metadata:  # nothing in the tensors would show it
        raise FileError(
            "the GGUF has prism.hadamard.version, so its weights need rotated activations. Use a "
            "file that was quantized from the original weights."
        )
    return ARCHITECTURES[found]
