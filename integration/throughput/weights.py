"""A vLLM loader that draws the weights on the device, the same in every server.

With vLLM's dummy weights every token takes the same few experts. Here the embeddings are large
beside what a layer adds to them, so a token's route follows from the token.
"""

import zlib
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

FP8_DEVIATION = 100  # of the codes, whose largest is 448
_ADDED_TO_THE_RESIDUAL = ("o_proj.weight", "down_proj.weight", "w2_weight")


@register_model_loader("seeded")
class SeededLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """There is nothing to fetch."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        """Fills the matrices. The norms are built as ones."""
        layers = model_config.hf_config.num_hidden_layers
        tensors = {name: parameter.data for name, parameter in model.named_parameters()}
        for name, tensor in tensors.items():
            if tensor.ndim < 2 or not name.endswith("weight"):
                continue
            deviation = 1.0 if "embed_tokens" in name else tensor.shape[-1] ** -0.5
            if name.endswith(_ADDED_TO_THE_RESIDUAL):
                deviation *= (2 * layers) ** -0.5
            generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
            if tensor.dtype.itemsize > 1:
                tensor.normal_(0, deviation, generator=generator)
            else:
                codes = torch.empty_like(tensor, dtype=torch.bfloat16)
                largest = torch.finfo(tensor.dtype).max
                codes.normal_(0, FP8_DEVIATION, generator=generator).clamp_(-largest, largest)
                tensor.copy_(codes)
                tensors[f"{name}_scale_inv"].fill_(deviation / FP8_DEVIATION)
        _log_kernels(model)


def _log_kernels(model: torch.nn.Module) -> None:
    """vLLM names them only in its debug log."""
    lines = set()
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if kind := getattr(method, "experts_cls", None):
            lines.add(f"Kernel of experts: {kind.__name__}")
        if kernel := getattr(method, "fp8_linear", None):
            lines.add(f"Kernel of fp8_linear: {type(kernel).__name__}")
    print(*lines, sep="\n", flush=True)


class Register:
    """Named as --worker-extension-cls, it has each worker import this module."""
