"""A small trained MoE from Hugging Face, as transformers runs it."""

from importlib.resources import files
from pathlib import Path

import torch

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS, EXPERTS = 24, 32


def load(layers=LAYERS):
    """Its first layers, in FP32. The whole model takes 5.3 GB."""
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, experts_implementation="eager", num_hidden_layers=layers
    ).requires_grad_(False)


def write_gguf(path):
    """The whole model in BF16, as llama.cpp's converter writes it. It takes 2.7 GB."""
    from huggingface_hub import hf_hub_download

    from support import gguf_models

    names = ("config.json", "tokenizer.json", "tokenizer_config.json", gguf_models.WEIGHTS)
    (folder,) = {Path(hf_hub_download(NAME, name)).parent for name in names}
    return gguf_models.write(folder, path, gguf_models.whole_tokenizer(folder), torch.bfloat16)


def sample_tokens():
    """Those of the text that `ep-plugin compare-servers` uses by default."""
    import transformers

    text = files("ep_plugin").joinpath("tools/compare_servers/sample.txt").read_text("utf-8")
    return transformers.AutoTokenizer.from_pretrained(NAME).encode(text)


def experts_inputs(model, tokens):
    """For each layer: the activations, ids and router weights that its experts are given."""
    seen = []
    hooks = [
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, args: seen.append(args))
        for layer in model.model.layers
    ]
    model.model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return seen
