"""Which tensor of a deepseek2 GGUF is which weight of the transformers model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ep_plugin.checkpoints.gguf.checkpoint import StoredTensor
from ep_plugin.checkpoints.gguf.errors import CONFIG, OVERRIDES, FileError
from ep_plugin.formats import gguf_formats

_FIX = f"Check {CONFIG} and {OVERRIDES} if you gave them, or convert the model again."


@dataclass(frozen=True)
class ExpertWeight:
    """Gate, up or down of a layer's experts: some rows of a tensor, as one may hold two."""

    tensor: StoredTensor
    rows: range

    def map(self) -> NDArray[np.uint8]:
        return self.tensor.map()[:, self.rows.start : self.rows.stop]


@dataclass
class GgufWeights:
    """Under the names that transformers gives them."""

    plain: dict[str, StoredTensor] = field(default_factory=dict)
    split_kv_b: dict[str, tuple[StoredTensor, StoredTensor]] = field(default_factory=dict)
    experts: dict[str, dict[str, ExpertWeight]] = field(default_factory=dict)  # gate, up, down

    def expert_tensors(self) -> list[StoredTensor]:
        return [weight.tensor for layer in self.experts.values() for weight in layer.values()]

    def dequantized(self, skip: set[str], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """All but the experts and `skip`, one at a time. Vectors keep their FP32."""
        for name, tensor in self.plain.items():
            if name not in skip:
                yield name, tensor.dequantize(dtype if len(tensor.shape) > 1 else torch.float32)
        for name, (keys, values) in self.split_kv_b.items():
            by_head = torch.cat([keys.dequantize(dtype).mT, values.dequantize(dtype)], dim=1)
            yield name, by_head.flatten(0, 1)


def find_weights(tensors: dict[str, StoredTensor], config: Any) -> GgufWeights:
    """Refuses a tensor that is missing, left over, of another shape, or of an unusable format."""
    finder = _Finder(tensors, config)
    finder.add("model.embed_tokens", "token_embd", config.vocab_size, config.hidden_size)
    for index in range(config.num_hidden_layers):
        finder.add_layer(index)
    finder.add("model.norm", "output_norm", config.hidden_size)
    finder.add("lm_head", "output", config.vocab_size, config.hidden_size)

    # Multi-token prediction layers follow the model's own, and are not loaded.
    drafts = {name.partition("nextn.")[0] for name in tensors if ".nextn." in name}
    for name in finder.left:
        if re.sub(r"(?<=\d\.).*", "", name) not in drafts:
            raise FileError(f"tensor {name} has no place in the model. {_FIX}")
    return finder.weights


class _Finder:
    def __init__(self, tensors: dict[str, StoredTensor], config: Any) -> None:
        self.left = dict(tensors)
        self.weights = GgufWeights()
        self._config = config

    def add(self, module: str, stored: str, *shape: int) -> None:
        self.weights.plain[f"{module}.weight"] = self._take(f"{stored}.weight", *shape)

    def add_layer(self, index: int) -> None:
        config, layer, block = self._config, f"model.layers.{index}", f"blk.{index}"
        self.add(f"{layer}.input_layernorm", f"{block}.attn_norm", config.hidden_size)
        self._add_attention(f"{layer}.self_attn", f"{block}.attn")
        self.add(f"{layer}.post_attention_layernorm", f"{block}.ffn_norm", config.hidden_size)
        if index < config.first_k_dense_replace:
            self._add_mlp(f"{layer}.mlp", f"{block}.ffn_{{}}", config.intermediate_size)
        else:
            self._add_moe(f"{layer}.mlp", block)

    def _add_attention(self, module: str, stored: str) -> None:
        config = self._config
        hidden, heads = config.hidden_size, config.num_attention_heads
        q_rank, rank = config.q_lora_rank, config.kv_lora_rank
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        if q_rank is None:
            self.add(f"{module}.q_proj", f"{stored}_q", heads * (nope + rope), hidden)
        else:
            self.add(f"{module}.q_a_proj", f"{stored}_q_a", q_rank, hidden)
            self.add(f"{module}.q_a_layernorm", f"{stored}_q_a_norm", q_rank)
            self.add(f"{module}.q_b_proj", f"{stored}_q_b", heads * (nope + rope), q_rank)
        self.add(f"{module}.kv_a_proj_with_mqa", f"{stored}_kv_a_mqa", rank + rope, hidden)
        self.add(f"{module}.kv_a_layernorm", f"{stored}_kv_a_norm", rank)
        self.add(f"{module}.o_proj", f"{stored}_output", hidden, heads * value)

        keys, values = f"{stored}_k_b.weight", f"{stored}_v_b.weight"
        if f"{stored}_kv_b.weight" in self.left:
            self.add(f"{module}.kv_b_proj", f"{stored}_kv_b", heads * (nope + value), rank)
            for copy in (keys, values):  # some files have both forms
                self.left.pop(copy, None)
        else:
            halves = self._take(keys, heads, rank, nope), self._take(values, heads, value, rank)
            self.weights.split_kv_b[f"{module}.kv_b_proj.weight"] = halves

    def _add_mlp(self, module: str, stored: str, inner: int) -> None:
        hidden = self._config.hidden_size
        self.add(f"{module}.gate_proj", stored.format("gate"), inner, hidden)
        self.add(f"{module}.up_proj", stored.format("up"), inner, hidden)
        self.add(f"{module}.down_proj", stored.format("down"), hidden, inner)

    def _add_moe(self, module: str, block: str) -> None:
        config = self._config
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        self.add(f"{module}.gate", f"{block}.ffn_gate_inp", config.n_routed_experts, hidden)
        if getattr(config, "topk_method", None) == "noaux_tc":
            bias = self._take(f"{block}.exp_probs_b.bias", config.n_routed_experts)
            self.weights.plain[f"{module}.gate.e_score_correction_bias"] = bias
        if shared := config.n_shared_experts:
            self._add_mlp(f"{module}.shared_experts", f"{block}.ffn_{{}}_shexp", shared * inner)

        if f"{block}.ffn_gate_up_exps.weight" in self.left:
            both = self._take_experts(block, "gate_up", 2 * inner, hidden)
            gate, up = (ExpertWeight(both.tensor, range(at, at + inner)) for at in (0, inner))
        else:
            gate, up = (self._take_experts(block, role, inner, hidden) for role in ("gate", "up"))
        down = self._take_experts(block, "down", hidden, inner)
        self.weights.experts[f"{module}.experts"] = {"gate": gate, "up": up, "down": down}

    def _take_experts(self, block: str, role: str, rows: int, cols: int) -> ExpertWeight:
        name = f"{block}.ffn_{role}_exps.weight"
        tensor = self._take(name, self._config.n_routed_experts, rows, cols)
        if tensor.format not in gguf_formats():
            raise FileError(
                f"tensor {name} is {tensor.type.name}, and routed experts must be one of "
                f"{', '.join(gguf_formats()).upper()}. Use a Q4_K_M, Q6_K or Q8_0 file, or "
                f"quantize with llama-quantize --tensor-type ffn_{role}_exps=q8_0."
            )
        return ExpertWeight(tensor, range(rows))

    def _take(self, name: str, *shape: int) -> StoredTensor:
        tensor = self.left.pop(name, None)
        if tensor is None:
            raise FileError(f"the GGUF has no tensor {name}. {_FIX}")
        if tensor.shape != shape:
            raise FileError(
                f"tensor {name} is {list(tensor.shape)}, where the model needs {list(shape)}. "
                + _FIX
            )
        if not tensor.can_dequantize():
            raise FileError(
                f"tensor {name} is {tensor.type.name}, which the gguf package cannot read. Use a "
                "file that llama.cpp has quantized, such as a Q4_K_M."
            )
        return tensor
