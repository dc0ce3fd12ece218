"""A tokenizer from a GGUF's metadata.

transformers builds one too, but knows few of the ways to split text, and drops control tokens that
are not spelt in the byte alphabet, as DeepSeek's are not.
"""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from ep_plugin.checkpoints.gguf.errors import TOKENIZER, FileError, brief
from ep_plugin.checkpoints.gguf.generation import stop_tokens, token_id
from ep_plugin.checkpoints.gguf.keys import Keys
from ep_plugin.checkpoints.gguf.splitting import RULES

_FIX = f"Name the original model's tokenizer with {TOKENIZER}."
_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding"}


def tokenizer_files(metadata: dict[str, Any]) -> dict[str, str]:
    """As transformers would save them, which takes it seconds, as it first copies the tokenizer."""
    keys = Keys(metadata, "tokenizer.ggml", _FIX)
    model, name = keys.get("model", str, None), keys.get("pre", str, None)
    if model != "gpt2" or name not in RULES:
        raise FileError(
            f"the GGUF's tokenizer ({brief(model)}, {brief(name)}) is not one of "
            f"{', '.join(RULES)}. {_FIX}"
        )
    rule = RULES[name]
    tokens, kinds = keys.get("tokens", list[str]), keys.get("token_type", list[int])
    if len(kinds) != len(tokens):
        raise keys.wrong("token_type", f"has {len(kinds)} entries for {len(tokens)} tokens")
    ids = {role: token_id(metadata, key) for role, key in _ROLES.items()}
    with_role = {*ids.values(), *stop_tokens(metadata)}

    def is_special(index: int) -> bool:
        is_text = re.fullmatch(rule.text_markers, tokens[index]) and index not in with_role
        return kinds[index] == TokenType.CONTROL and not is_text

    tokenizer = Tokenizer(_merger(keys, tokens, rule.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.splits]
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
    tokenizer.post_processor = _framing(keys, tokens, ids)
    config = {
        "tokenizer_class": "TokenizersBackend",
        "chat_template": _chat_templates(metadata),
        "clean_up_tokenization_spaces": False,
        **{role: tokens[index] for role, index in ids.items() if index is not None},
    }
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}


def _framing(keys: Keys, tokens: list[str], ids: dict[str, int | None]) -> Any:
    """Adds the tokens that the file wants around a text."""
    ends = {end: ids[f"{end}_token"] for end in ("bos", "eos")}
    added = [end for end in ends if keys.get(f"add_{end}_token", bool, False)]
    special = []
    for end in added:
        if (index := ends[end]) is None:
            raise keys.wrong(f"add_{end}_token", f"is true, and there is no {end}_token_id")
        special.append({"id": end, "ids": [index], "tokens": [tokens[index]]})
    first, second = (
        [p for p in ("bos", text, "eos") if p in (text, *added)] for text in ("$A", "$B")
    )
    return processors.TemplateProcessing(first, first + second, special)


def _merger(keys: Keys, tokens: list[str], whole_words: bool) -> Any:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    for index, token in enumerate(tokens):
        if vocabulary[token] != index:
            raise keys.wrong("tokens", f"has {brief(token)} twice")
    merges = [merge.partition(" ")[::2] for merge in keys.get("merges", list[str])]
    for left, right in merges:
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise keys.wrong("merges", f"has {brief(f'{left} {right}')}, which its tokens lack")
    return models.BPE(vocabulary, merges, ignore_merges=whole_words)


def _chat_templates(metadata: dict[str, Any]) -> str | list[dict[str, str]] | None:
    """The one template, or all by their names, such as "tool_use"."""
    keys = Keys(metadata, "tokenizer", _FIX)
    default: str | None = keys.get("chat_template", str, None)
    names = [key.split(".", 2)[2] for key in metadata if key.startswith("tokenizer.chat_template.")]
    named = {name: keys.get(f"chat_template.{name}", str) for name in names}
    if not named:
        return default
    named |= {"default": default} if default else {}
    return [{"name": name, "template": template} for name, template in named.items()]
