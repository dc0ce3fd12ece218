"""The weight formats, one in each file, and their registry. They import without torch."""

from importlib import import_module

from ep_plugin.abi import GGUF_FORMATS
from ep_plugin.formats.base import WeightFormat
from ep_plugin.formats.gguf import GgufFormat

__all__ = ["GgufFormat", "WeightFormat", "register"]

FORMATS: dict[str, WeightFormat] = {}


def register(format: WeightFormat) -> None:
    """Makes a format known to ExpertMatrix and to profiles. The CPU can then run it, and so can a
    GPU if a back end takes it."""
    if format.name in FORMATS or "+" in format.name:
        raise ValueError(f"a format's name must be new and have no '+', unlike {format.name!r}")
    FORMATS[format.name] = format


def find(name: str) -> WeightFormat:
    if name not in FORMATS:
        raise ValueError(f"format {name!r} is unknown; use one of {', '.join(FORMATS)}")
    return FORMATS[name]


def gguf_formats() -> dict[str, GgufFormat]:
    return {name: format for name, format in FORMATS.items() if isinstance(format, GgufFormat)}


def ggml_types() -> dict[str, WeightFormat]:
    """The format of experts that a GGUF file stores in each of these types."""
    packed = {format.ggml_type: format for format in gguf_formats().values()}
    return packed | dict.fromkeys(("F16", "BF16", "F32"), FORMATS["dense"])


def of_ggml_type(name: str) -> WeightFormat | None:
    return ggml_types().get(name)


def is_gguf(names: str) -> bool:
    """Of a layer's formats as a profile names them, such as "q4_k+q8_0"."""
    return set(names.split("+")) <= gguf_formats().keys()


for _file in ("dense", "fp8_block", "fp8_channel", "mxfp4", "int4", "nvfp4", *GGUF_FORMATS):
    register(import_module(f"{__name__}.{_file}").FORMAT)
