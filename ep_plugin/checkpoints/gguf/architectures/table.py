"""What describes an architecture: its keys, its tensors, and what the converter did to them.

A missing key gets a default only if llama.cpp's converter leaves it out for that value alone, or if
the tensors would show a wrong one.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ep_plugin.checkpoints.gguf.keys import REQUIRED, SIZE, Keys


class Key(NamedTuple):
    """One of the metadata, without the architecture's name in front."""

    name: str
    kind: Any = SIZE
    default: Any = REQUIRED


@dataclass(frozen=True)
class Source:
    """What a configuration is made from."""

    keys: Keys
    tensors: Collection[str]
    overrides: Mapping[str, Any]
    tokenizer: object  # its tokenizer.ggml.pre


@dataclass(frozen=True)
class Renamed:
    """A tensor whose name the gguf package does not give. It has the first of `stored` that the
    file has, after the layer's "blk.N."."""

    shape: tuple[int, ...]
    stored: tuple[str, ...]


def renamed(stored: str, *shape: int) -> Renamed:
    return Renamed(shape, (stored,))


@dataclass(frozen=True)
class ExpertIds:
    """A table of integers, each of which is one of `count` experts."""

    stored: str
    shape: tuple[int, ...]
    count: int


@dataclass(frozen=True)
class Qkv:
    """An attention's q_proj, k_proj and v_proj, which may be one tensor. If `paired`, the rows of
    Q and K that RoPE turns together are neighbours, and not half a head apart."""

    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    bias: bool = False
    paired: bool = False


@dataclass(frozen=True)
class KvB:
    """MLA's kv_b_proj, which newer files have in two halves, with the first transposed."""

    heads: int
    key_dim: int
    value_dim: int
    rank: int


@dataclass(frozen=True)
class Routed:
    """A layer's routed experts. Gate and up may be one tensor."""

    count: int
    inner: int
    hidden: int


# By the names of the original checkpoint. A bare shape is a tensor that the gguf package names.
Tensors = dict[str, tuple[int, ...] | Renamed | ExpertIds | Qkv | KvB | Routed]


def ends(config: Any) -> Tensors:
    """A file has no output matrix if that is the embedding's."""
    table = config.vocab_size, config.hidden_size
    return {
        "model.embed_tokens.weight": table,
        "model.norm.weight": (config.hidden_size,),
        "lm_head.weight": Renamed(table, ("output.weight", "token_embd.weight")),
    }


@dataclass(frozen=True)
class Architecture:
    name: str  # as in general.architecture
    # The classes that have its weights, with the model types that an engine knows for each. The
    # first of each is the default.
    classes: Mapping[str, tuple[str, ...]]
    keys: Mapping[str, Key]  # by their names in config.json, besides those that all have
    derive: Callable[[Source, dict[str, Any]], dict[str, Any]]  # the rest, given those
    # These three are given the final configuration, with what the user has overridden.
    layer: Callable[[Any, int], Tensors]
    ends: Callable[[Any], Tensors] = ends
    check: Callable[[Any, str], None] | None = None
    named_as: str | None = None  # whose tensor names it has, if the gguf package does not know it
    layer_prefix: str = "model.layers.{}."
    neutral: Mapping[str, Any] = field(default_factory=dict)  # keys that may have no other value


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": entry for name, entry in tensors.items()}
