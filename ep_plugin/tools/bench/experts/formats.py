"""The weight formats, as --format names them. This module does not need torch."""

from ep_plugin.runtime.profiles.tile_flaws import GGUF as GGUF
from ep_plugin.tools.errors import InputError
from ep_plugin.tools.workloads.models import Model

FORMATS = ("bf16", "fp8", "mxfp4", *GGUF)
IN_PROFILES = {"bf16": "dense", "fp8": "fp8_block"}  # --format takes these names too


def default_format(model: Model) -> str:
    return "fp8" if model.fp8_experts else "mxfp4" if model.mxfp4_experts else "bf16"


def read_format(word: str, model: Model) -> str:
    word = word.strip().lower()
    format = next((short for short, long in IN_PROFILES.items() if long == word), word)
    check_format(format, model)
    return format


def check_format(format: str, model: Model) -> None:
    if format not in FORMATS:
        raise InputError(f"--format {format!r} is unknown. Use one of {', '.join(FORMATS)}.")
    blocks = (256 if format.endswith("_k") else 32, 32) if format in (*GGUF, "mxfp4") else (1, 1)
    for name, size, block in (
        ("a hidden", model.hidden, blocks[0]),
        ("an intermediate", model.intermediate, 128 if format == "fp8" else blocks[1]),
    ):
        if size % block:
            raise InputError(
                f"--format {format} needs {name} size that is a multiple of {block}, and "
                f"{model.name} has {size}. Use --format bf16."
            )
