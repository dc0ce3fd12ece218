"""A transformers configuration from a GGUF's metadata."""

from collections.abc import Mapping
from typing import Any

from ep_plugin.checkpoints.gguf.architectures import architecture_of
from ep_plugin.checkpoints.gguf.architectures.parts import MAX_POSITIONS
from ep_plugin.checkpoints.gguf.architectures.table import Key, Source
from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.errors import CONFIG, FileError
from ep_plugin.checkpoints.gguf.generation import token_id, vocabulary_size
from ep_plugin.checkpoints.gguf.keys import SIZE, Keys, between

MAX_LAYERS = 512  # as in llama.cpp

_FIX = f"Name the original model's configuration with {CONFIG}."
_KEYS = {
    "max_position_embeddings": Key("context_length", between(1, MAX_POSITIONS)),
    "hidden_size": Key("embedding_length"),
    "num_attention_heads": Key("attention.head_count"),
    "rms_norm_eps": Key("attention.layer_norm_rms_epsilon", between(1e-30, 1.0)),
}
# Any other value asks for arithmetic that none of the architectures has.
_NEUTRAL = {
    "attention.causal": True,
    "attention.temperature_scale": 0.0,
    "rope.scale_linear": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_attn_factor": 1.0,
    "rope.scaling.yarn_ext_factor": 1.0,
    "rope.scaling.yarn_truncate": True,
}


def model_config(
    checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The content of a config.json. What the file lacks must be in `overrides`, which the engine
    applies."""
    architecture, metadata = architecture_of(checkpoint), checkpoint.metadata
    keys = Keys(metadata, architecture.name, _FIX)
    for key, neutral in {**_NEUTRAL, **architecture.neutral}.items():
        if (value := keys.get(key, type(neutral), neutral)) != neutral:
            raise FileError(
                f"the GGUF's {keys.full(key)} is {value}, and only {neutral} is supported. Serve "
                "another model, or leave the ep_plugin flag out."
            )
    blocks = keys.get("block_count", between(1, MAX_LAYERS))
    experts = keys.get("expert_count", SIZE)
    model_class, types = next(iter(architecture.classes.items()))
    config = {
        "architectures": [model_class],
        "model_type": types[0],
        "dtype": "bfloat16",
        "vocab_size": vocabulary_size(metadata),
        "bos_token_id": token_id(metadata, "bos"),
        "eos_token_id": token_id(metadata, "eos"),
        "tie_word_embeddings": False,  # each of the two reads the tensor in its own form
        "num_hidden_layers": blocks - keys.get("nextn_predict_layers", between(0, blocks - 1), 0),
        "num_experts_per_tok": keys.get("expert_used_count", between(1, experts)),
        **{name: keys.get(*key) for name, key in {**_KEYS, **architecture.keys}.items()},
    }
    source = Source(keys, checkpoint.tensors, overrides or {}, metadata.get("tokenizer.ggml.pre"))
    return config | architecture.derive(source, config)
