"""DeepSeek's tokenizer from a GGUF's metadata.

transformers builds one too, but knows neither of DeepSeek's ways to split text, and drops control
tokens that are not spelt in the byte alphabet, as DeepSeek's are not.
"""

import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ep_plugin.checkpoints.gguf.errors import TOKENIZER, FileError, brief
from ep_plugin.checkpoints.gguf.generation import stop_tokens, token_id
from ep_plugin.checkpoints.gguf.keys import Keys

_FIX = f"Name the original model's tokenizer with {TOKENIZER}."

# V2 takes the cased letters, less some blocks.
_V2_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{ab68}\x{10570}-\x{105bc}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)

# A file names its rule for splitting text before merging. Each pattern splits what the last left.
_SPLITS = {
    "deepseek-llm": (
        r"[\r\n]",
        rf"\s?{_V2_LETTER}+",
        r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
        r"\s+$",
        r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
        r"\p{N}+",
    ),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
}

# llama.cpp's converter makes a control token of every added token between these brackets. To
# DeepSeek they are text, such as the tool and search markers that a client looks for in an answer.
# Only the marks of a sequence's ends, the padding and the placeholders are left out of answers.
_TEXT_MARKER = re.compile(
    r"<\uff5c(?!(begin|end)\u2581of\u2581sentence|\u2581pad|place\u2581holder\u2581no).*\uff5c>"
)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding"}


def build_tokenizer(metadata: dict[str, Any]) -> Any:
    keys = Keys(metadata, "tokenizer.ggml", _FIX)
    model, rule = keys.get("model", str, None), keys.get("pre", str, None)
    if model != "gpt2" or rule not in _SPLITS:
        raise FileError(
            f"the GGUF's tokenizer ({brief(model)}, {brief(rule)}) is not {' or '.join(_SPLITS)}. "
            + _FIX
        )
    tokens, kinds = keys.get("tokens", list[str]), keys.get("token_type", list[int])
    if len(kinds) != len(tokens):
        raise keys.wrong("token_type", f"has {len(kinds)} entries for {len(tokens)} tokens")
    ids = {role: token_id(metadata, key) for role, key in _ROLES.items()}
    with_role = {*ids.values(), *stop_tokens(metadata)}

    def is_special(index: int) -> bool:
        is_text = _TEXT_MARKER.fullmatch(tokens[index]) and index not in with_role
        return kinds[index] == TokenType.CONTROL and not is_text

    tokenizer = Tokenizer(_merger(keys, tokens))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[rule]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(tokens[index], normalized=False, special=is_special(index))
            for index, kind in enumerate(kinds)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    built = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=_chat_templates(metadata),
        clean_up_tokenization_spaces=False,
        **{role: tokens[index] for role, index in ids.items() if index is not None},
    )
    for end in ("bos", "eos"):
        add = keys.get(f"add_{end}_token", bool, False)
        if add and ids[f"{end}_token"] is None:
            raise keys.wrong(f"add_{end}_token", f"is true, and there is no {end}_token_id")
        setattr(built, f"add_{end}_token", add)
    return built


def _merger(keys: Keys, tokens: list[str]) -> Any:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    for index, token in enumerate(tokens):
        if vocabulary[token] != index:
            raise keys.wrong("tokens", f"has {brief(token)} twice")
    merges = [merge.partition(" ")[::2] for merge in keys.get("merges", list[str])]
    for left, right in merges:
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise keys.wrong("merges", f"has {brief(f'{left} {right}')}, which its tokens lack")
    return models.BPE(vocabulary, merges)


def _chat_templates(metadata: dict[str, Any]) -> str | dict[str, str] | None:
    """The one template, or all by their names, such as "tool_use"."""
    keys = Keys(metadata, "tokenizer", _FIX)
    default: str | None = keys.get("chat_template", str, None)
    names = [key.split(".", 2)[2] for key in metadata if key.startswith("tokenizer.chat_template.")]
    named = {name: keys.get(f"chat_template.{name}", str) for name in names}
    return named | ({"default": default} if default else {}) if named else default
