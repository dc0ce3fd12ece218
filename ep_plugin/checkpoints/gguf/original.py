"""The original model's configuration, where the user gives it in place of a GGUF's metadata."""

from pathlib import Path
from typing import Any

import msgspec
from transformers import GenerationConfig, PreTrainedConfig

from ep_plugin.checkpoints.gguf.architectures.table import Architecture
from ep_plugin.checkpoints.gguf.errors import CONFIG, FileError, brief

# What GLM's class does whatever its configuration says, or unless it says otherwise.
_GLM = {"topk_method": "noaux_tc", "first_k_dense_replace": 1}
# These describe the original's files.
_DROPPED = ("auto_map", "quantization_config", "_commit_hash")


def original_config(source: str, architecture: Architecture, **hub: Any) -> dict[str, Any]:
    """The content of a config.json. `source` is that file, its folder, or a name on the hub."""
    try:
        whole, _ = PreTrainedConfig.get_config_dict(source, **hub)
        whole = msgspec.convert(whole, dict[str, Any])
    except (OSError, ValueError, TypeError, msgspec.ValidationError) as error:
        raise FileError(f"{CONFIG} {source} cannot be read: {error}") from None
    if not whole:
        raise FileError(f"{CONFIG} {source} has no config.json. Name the folder that does.")
    config = whole.get("text_config") or whole  # a GGUF has only the language model
    model_class = _model_class(config, architecture, source)
    types = architecture.classes[model_class]
    return {
        **(_GLM if model_class == "Glm4MoeLiteForCausalLM" else {}),
        **{name: value for name, value in config.items() if name not in _DROPPED},
        **({"n_shared_experts": 0} if config.get("n_shared_experts", 0) is None else {}),
        "architectures": [model_class],
        # Any other type would need the model's own code.
        "model_type": config["model_type"] if config.get("model_type") in types else types[0],
        "tie_word_embeddings": False,  # the file's tensors say whether they are tied
    }


def _model_class(config: dict[str, Any], architecture: Architecture, source: str) -> str:
    named, model_type = config.get("architectures"), config.get("model_type")
    for model_class, types in architecture.classes.items():
        if (model_class in named) if named else (model_type in (*types, None)):
            return model_class
    raise FileError(
        f"{CONFIG} {source} describes {brief(named or model_type)}, and a {architecture.name} GGUF "
        f"has the weights of {' or '.join(architecture.classes)}. Name the configuration of the "
        "model that the file was made from, or leave that flag out."
    )


def original_generation_config(source: str, **hub: Any) -> dict[str, Any]:
    """The content of the generation_config.json beside it, which is empty if there is none."""
    folder = Path(source).parent if Path(source).is_file() else source
    if Path(folder).is_dir() and not Path(folder, "generation_config.json").exists():
        return {}
    try:
        return dict(GenerationConfig.from_pretrained(folder, **hub).to_diff_dict())
    except (OSError, ValueError) as error:
        if not Path(folder).is_dir():  # the hub has none
            return {}
        raise FileError(f"{CONFIG} {source} cannot be read: {error}") from None
