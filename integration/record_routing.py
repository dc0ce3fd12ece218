"""Records the experts that a model chooses for a text, as a trace for `--routing`.

    python -m integration.record_routing MODEL trace.npy [--text FILE]

transformers runs the model in FP32 on the CPU, so it must be small. Each file is one sequence.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from ep_plugin.errors import InputError
from ep_plugin.tools.compare_servers.scoring import read_texts


def record(source: str, texts: Sequence[str]) -> NDArray[Any]:
    """Ids [tokens, MoE layers, topk], in the smallest type that holds them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(
        source, dtype=torch.float32, experts_implementation="eager"
    )
    # transformers calls a layer's experts with the activations, the ids and the weights.
    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    if not layers:
        raise InputError(f"{source} has no routed experts. Give a MoE model.")
    seen: list[torch.Tensor] = []
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1]))
    parts = []
    for text in texts:
        with torch.no_grad():
            model(torch.tensor([tokenizer.encode(text)]), use_cache=False)
        parts.append(torch.stack(seen, dim=1).numpy())
        seen.clear()
    ids: NDArray[Any] = np.concatenate(parts)
    return ids.astype(np.min_scalar_type(ids.max()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on Hugging Face")
    parser.add_argument("trace", type=Path)
    parser.add_argument(
        "--text", type=Path, action="append", help="default: the sample of compare-servers"
    )
    given = parser.parse_args()
    try:
        ids = record(given.model, read_texts(given.text or [], []))
        with given.trace.open("wb") as file:
            np.save(file, ids)
    except (InputError, OSError) as error:
        parser.exit(2, f"{error}\n")
    print(f"{given.trace}: {ids.dtype} {list(ids.shape)}")


if __name__ == "__main__":
    main()
