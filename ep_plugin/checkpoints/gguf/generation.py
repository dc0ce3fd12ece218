"""Which tokens end an answer, and how the model wants to be sampled, from a GGUF's metadata."""

from typing import Any

from gguf import TokenType

from ep_plugin.checkpoints.gguf.errors import CONFIG, TOKENIZER
from ep_plugin.checkpoints.gguf.keys import Keys, between

_FIX = (
    "Download the file again, or give the original model's folder, with its "
    f"generation_config.json, to {CONFIG} and {TOKENIZER}."
)
# A file has room for only one eos_token_id, so llama.cpp also knows such tokens by their text.
# These are the ones of DeepSeek, Kimi, Qwen, GLM and Granite.
_STOP_TEXTS = (
    "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|im_end|>", "[EOS]", "[EOT]", "<|endoftext|>",
    "<|end_of_text|>",
)  # fmt: skip
_SAMPLING = {
    "temp": ("temperature", between(0.0)),
    "top_k": ("top_k", between(-1)),
    "top_p": ("top_p", between(1e-9, 1.0)),
    "min_p": ("min_p", between(0.0, 1.0)),
}


def token_id(metadata: dict[str, Any], role: str) -> int | None:
    """`role` is the key's first word, such as "bos" or "padding"."""
    keys = Keys(metadata, "tokenizer.ggml", _FIX)
    index: int | None = keys.get(f"{role}_token_id", between(0), None)
    if index is not None and index >= (size := vocabulary_size(metadata)):
        raise keys.wrong(f"{role}_token_id", f"is {index}, and there are only {size} tokens")
    return index


def vocabulary_size(metadata: dict[str, Any]) -> int:
    tokens = Keys(metadata, "tokenizer.ggml", _FIX).get("tokens", list[str], ())
    architecture = metadata["general.architecture"]
    return len(tokens) or Keys(metadata, architecture, _FIX).get("vocab_size", between(1))


def stop_tokens(metadata: dict[str, Any]) -> list[int]:
    keys = Keys(metadata, "tokenizer.ggml", _FIX)
    ids = [token_id(metadata, role) for role in ("eos", "eot", "eom")]
    tokens = zip(keys.get("tokens", list[str], ()), keys.get("token_type", list, ()), strict=False)
    for index, (token, kind) in enumerate(tokens):
        if kind == TokenType.CONTROL and token in _STOP_TEXTS:
            ids.append(index)
    return [index for index in dict.fromkeys(ids) if index is not None]


def generation_config(
    metadata: dict[str, Any], eos: int | list[int] | None = None
) -> dict[str, Any]:
    """The content of a generation_config.json. `eos` ends an answer besides the file's own."""
    stops = stop_tokens(metadata) + ([eos] if isinstance(eos, int) else eos or [])
    if not stops:
        raise Keys(metadata, "tokenizer.ggml", _FIX).wrong(
            "eos_token_id", "is missing, so no answer would end"
        )
    keys = Keys(metadata, "general.sampling", _FIX)
    sampling = {name: keys.get(key, kind, None) for key, (name, kind) in _SAMPLING.items()}
    given = {name: value for name, value in sampling.items() if value is not None}
    return {"eos_token_id": list(dict.fromkeys(stops)), "do_sample": True, **given}
