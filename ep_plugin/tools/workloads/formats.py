"""The weight formats, as --format names them. This module does not need torch."""

from ep_plugin import formats
from ep_plugin.errors import InputError
from ep_plugin.formats import fp8_channel, int4, mxfp4
from ep_plugin.ops.packed import PANEL
from ep_plugin.tools.workloads.models import Model

_VARIANTS = (mxfp4.WITH_FP8, fp8_channel.PER_TENSOR, *int4.VARIANTS)
FORMATS = {format.word: format for format in (*formats.FORMATS.values(), *_VARIANTS)}


def default_format(model: Model) -> str:
    return model.weights.formats[0].word


def read_format(word: str, model: Model) -> str:
    word = word.strip().lower()
    format = formats.FORMATS[word].word if word in formats.FORMATS else word
    check_format(format, model)
    return format


def in_format(model: Model, words: str | None) -> Model:
    """With experts in a format of --format, or in several as a profile names them."""
    if words is None:
        return model
    names = FORMATS[words.lower()].name if words.lower() in FORMATS else words.lower()
    if not set(names.split("+")) <= set(formats.FORMATS):
        raise InputError(f"--format {names} is unknown. Use {', '.join(formats.FORMATS)}.")
    return model.with_format(names)


def check_format(format: str, model: Model) -> None:
    if format not in FORMATS:
        raise InputError(f"--format {format!r} is unknown. Use one of {', '.join(FORMATS)}.")
    # Gate and up are cut from one tensor. Down has a format with short blocks where it must.
    (rows, group), (weights, _) = FORMATS[format].block, FORMATS[format].unit
    if FORMATS[format].extras:  # whose groups are equal
        rows = weights = group
    for name, size, block in (
        ("a hidden", model.hidden, weights),
        ("an intermediate", model.intermediate, max(rows, min(weights, PANEL))),
    ):
        if size % block:
            raise InputError(
                f"--format {format} needs {name} size that is a multiple of {block}, and "
                f"{model.name} has {size}. Use --format bf16."
            )
