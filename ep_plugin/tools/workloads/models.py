"""A model's routed layer, from a preset or from its config.json, read as vLLM reads that."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from ep_plugin.errors import InputError
from ep_plugin.formats import FORMATS, dense, fp8_block, mxfp4
from ep_plugin.runtime.planning import GPTQ, ExpertSpec
from ep_plugin.text import printable
from ep_plugin.tools.workloads.quantization import Quantization

MAX_BYTES = 16 << 20

Size = Annotated[int, msgspec.Meta(gt=0, le=1 << 20)]
Fields = TypeVar("Fields")

_WITH_A_FIELD = (dense.FORMAT, fp8_block.FORMAT, mxfp4.FORMAT)


class Model(msgspec.Struct, frozen=True):
    name: str
    hidden: int
    num_experts: int
    topk: int
    intermediate: int
    fp8_experts: bool = False  # in blocks of 128 x 128
    groups: int = 1  # a token's experts lie in its best `topk_groups` of these
    topk_groups: int = 1
    group_scored_by: int = 2  # the sum of so many best experts ranks a group: V2's is 1
    mxfp4_experts: bool = False
    dtype: str = "bfloat16"  # of the activations
    other_format: str | None = msgspec.field(default=None, name="gguf_format")
    unsupported: str | None = None  # what the experts need, and the plugin's kernels lack
    variant: str | None = None  # of other_format, as ExpertSpec has it

    @property
    def weights(self) -> ExpertSpec:
        own = fp8_block if self.fp8_experts else mxfp4 if self.mxfp4_experts else dense
        sizes = (self.hidden, self.intermediate)
        return ExpertSpec(
            self.other_format or own.FORMAT.name, *sizes, self.dtype, self.unsupported, self.variant
        )

    def with_format(self, format: str) -> Self:
        """In one of the plugin's formats, as a profile names it."""
        found = FORMATS.get(format)
        return replace(
            self,
            fp8_experts=found is fp8_block.FORMAT,
            mxfp4_experts=found is mxfp4.FORMAT,
            other_format=None if found in _WITH_A_FIELD else format,
            unsupported=None,
            variant=None,
        )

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

_FIX = (
    f"Give a preset ({', '.join(PRESETS)}), an MoE model's folder with a config.json, or its name "
    "on Hugging Face."
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
# For each of DeepSeek's names, those that models use, in the order in which vLLM tries them.
_SPELLINGS = {
    "n_routed_experts": ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts"),
    "num_experts_per_tok": (
        *("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk"),
        *("moe_top_k", "moe_k", "top_k"),
    ),
    "moe_intermediate_size": ("moe_intermediate_size", "intermediate_size"),
    "hidden_size": ("moe_latent_size", "hidden_size"),  # what the experts take
    "hidden_act": ("mlp_hidden_act", "hidden_activation", "hidden_act"),
}
# What vLLM's code of a model gives its experts, though no field of the configuration says so.
_IMPLIED = {"gpt_oss": "an expert bias", "llama4_text": "a router weight on the input"}


class _Config(msgspec.Struct):
    hidden_size: Size
    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    dtype: str | None = None
    hidden_act: str = "silu"
    quantization_config: Quantization | None = None
    expert_dtype: str | None = None  # V4 keeps FP4 experts in an FP8 checkpoint
    model_type: str | None = None
    topk_method: str | None = None
    n_group: Size | None = None
    topk_group: Size | None = None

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


def find_model(name: str, dtype: str = "auto") -> Model:
    """`dtype` is vLLM's option of that name."""
    model = PRESETS.get(name) or _read_model(name)
    return model if dtype == "auto" else replace(model, dtype=dtype)


def _read_model(name: str) -> Model:
    path = config_path(name)
    config = read_config(name, path, _Config)
    quantization = config.quantization_config
    format = quantization.format() if quantization else dense.FORMAT
    foreign = quantization.described() if quantization and format is None else None
    is_silu = config.hidden_act.lower() in ("silu", "swish")
    activation = None if is_silu else f"activation {config.hidden_act!r}"
    stored = config.expert_dtype or ("fp4" if config.model_type == "deepseek_v4" else "fp8")
    is_v4 = format is fp8_block.FORMAT and stored == "fp4"
    if is_v4:
        format = mxfp4.FORMAT
    groups, topk_groups = config.groups()
    half = config.dtype in ("float16", "half") if config.dtype else _stores_only_fp16(path.parent)
    model = Model(
        name,
        config.hidden_size,
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        groups=groups,
        topk_groups=topk_groups,
        group_scored_by=1 if config.topk_method == "group_limited_greedy" else 2,
        dtype="float16" if half else "bfloat16",  # which vLLM also takes in place of float32
    ).with_format((format or dense.FORMAT).name)
    unsupported = foreign or activation or _IMPLIED.get(config.model_type or "")
    of_a_quantizer = model.other_format or (model.mxfp4_experts and not is_v4)
    variant = format.word if format and of_a_quantizer else None
    if variant and quantization and quantization.quant_method.lower() == "gptq":
        variant = GPTQ
    return replace(model, unsupported=unsupported, variant=variant)


def config_path(name: str) -> Path:
    """A folder wins over a model on the hub, as it does in vLLM."""
    path = Path(name).expanduser()
    if path.name == "config.json":
        return path
    if path.exists() or not _HUB_NAME.fullmatch(name):
        return path / "config.json"
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # its errors and its HTTP client's have no common class
        cause = printable(str(error).strip().partition("\n")[0])
        raise InputError(
            f"--model {name} is no preset and no folder, and its config.json cannot be had from "
            f"Hugging Face ({type(error).__name__}: {cause}). {_FIX}"
        ) from None


def read_config(name: str, path: Path, kind: type[Fields]) -> Fields:
    try:
        if not path.is_file() and path.exists():
            raise OSError(0, "it is not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"--model {name} is no preset, and {path} cannot be read ({error.strerror}). {_FIX}"
        ) from None
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MB")
        # Not msgspec's parser, because transformers writes Infinity.
        return msgspec.convert(_flatten(msgspec.convert(json.loads(data), dict)), kind)
    except json.JSONDecodeError as error:
        cause = f"it is truncated or not JSON ({error})"
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = printable(str(error))
    raise InputError(f"{path} describes no MoE layer: {cause}. {_FIX}")


def _flatten(root: dict[str, Any]) -> dict[str, Any]:
    """The language model's fields under DeepSeek's names. Type and quantization are the root's
    first."""
    text = root
    while inner := [text[name] for name in _TEXT_CONFIGS if isinstance(text.get(name), dict)]:
        text = inner[0]
    fields = {name: value for name, value in text.items() if value is not None}
    for ours, names in _SPELLINGS.items():
        if values := [fields[name] for name in names if name in fields]:
            value = values[0]  # or a list, by layer or by modality
            fields[ours] = value[0] if isinstance(value, list) and value else value
    for ours, other in (("dtype", "torch_dtype"), ("quantization_config", "compression_config")):
        values = [config.get(name) for config in (root, text) for name in (ours, other)]
        fields[ours] = next(filter(None, values), None)
    return fields


def _stores_only_fp16(folder: Path) -> bool:
    """Where the config names no type, vLLM takes that of the weights."""
    types = set()
    for path in folder.glob("*.safetensors"):
        try:
            with path.open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 1 << 27)))
            types |= {tensor.get("dtype") for tensor in header.values()}
        except (OSError, ValueError, AttributeError):
            raise InputError(
                f"{path} cannot be read, and config.json names no `dtype`. Add that to it."
            ) from None
    return types & {"F16", "BF16", "F32"} == {"F16"}
