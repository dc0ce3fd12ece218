"""The shape of a model's routed layer, from a preset or from its config.json."""

import codecs
from pathlib import Path
from typing import Any

import msgspec

from ep_plugin.bench.errors import InputError
from ep_plugin.options import Positive


class Model(msgspec.Struct, frozen=True):
    name: str
    hidden: int
    num_experts: int
    topk: int
    intermediate: int
    fp8_experts: bool = False  # they quantize their input, so `wire: auto` may be FP8
    groups: int = 1  # a token's experts lie in its best `topk_groups` of these
    topk_groups: int = 1
    group_scored_by: int = 2  # the sum of so many best experts ranks a group: V2's is 1
    mxfp4_experts: bool = False

    def check_ranks(self, num_ranks: int) -> None:
        if num_ranks > self.num_experts:
            raise InputError(
                f"{num_ranks} ranks are more than the model's {self.num_experts} experts. "
                "Use fewer."
            )


PRESETS = {
    model.name: model
    for model in (
        Model("v2-lite", 2048, 64, 6, 1408),
        Model("r1", 7168, 256, 8, 2048, fp8_experts=True, groups=8, topk_groups=4),
        Model("v4-flash", 4096, 256, 6, 2048, mxfp4_experts=True),
        Model("v4-pro", 7168, 384, 6, 3072, mxfp4_experts=True),
    )
}


class _Config(msgspec.Struct):
    hidden_size: Positive
    n_routed_experts: Positive
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    quantization_config: dict[str, Any] | None = None
    expert_dtype: str | None = None  # V4 keeps FP4 experts in an FP8 checkpoint
    model_type: str | None = None
    topk_method: str | None = None
    n_group: Positive | None = None
    topk_group: Positive | None = None

    def __post_init__(self) -> None:
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok is over n_routed_experts")
        groups, kept = self.groups()
        if self.n_routed_experts % groups:
            raise ValueError(f"n_group {groups} does not divide n_routed_experts")
        if kept > groups:
            raise ValueError(f"topk_group {kept} is over n_group {groups}")
        if kept * self.n_routed_experts // groups < self.num_experts_per_tok:
            raise ValueError(f"topk_group {kept} leaves fewer experts than num_experts_per_tok")

    def groups(self) -> tuple[int, int]:
        """How many there are, and how many are kept. V4 and a greedy V2 ignore both fields."""
        method = self.topk_method or ("greedy" if self.model_type == "deepseek_v2" else None)
        if method == "greedy" or self.model_type == "deepseek_v4":
            return 1, 1
        if self.topk_group is None and self.n_group not in (None, 1):
            raise ValueError(f"n_group is {self.n_group}, but topk_group is missing")
        return self.n_group or 1, self.topk_group or 1


def find_model(name: str) -> Model:
    if name in PRESETS:
        return PRESETS[name]
    mend = f"Give a preset ({', '.join(PRESETS)}), or a DeepSeek model's folder with a config.json."
    path = Path(name) if Path(name).name == "config.json" else Path(name, "config.json")
    try:
        config = msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=_Config)
    except OSError as error:
        raise InputError(
            f"--model {name} is no preset, and {path} cannot be read ({error.strerror}). {mend}"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} describes no MoE layer: {error}. {mend}") from None
    method = (config.quantization_config or {}).get("quant_method")
    groups, topk_groups = config.groups()
    fp8 = method in ("fp8", "deepseek_v4_fp8")
    stored = config.expert_dtype or ("fp4" if config.model_type == "deepseek_v4" else "fp8")
    return Model(
        name,
        config.hidden_size,
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        fp8_experts=fp8 and stored != "fp4",
        groups=groups,
        topk_groups=topk_groups,
        group_scored_by=1 if config.topk_method == "group_limited_greedy" else 2,
        mxfp4_experts=fp8 and stored == "fp4",
    )
