"""DeepSeek's tokenizer from a GGUF's metadata.

transformers builds one too, but knows neither of DeepSeek's ways to split text, and drops control
tokens that are not spelt in the byte alphabet, as DeepSeek's are not.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ep_plugin.errors import LoadError

_MEND = "Name the original model's tokenizer with --tokenizer."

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


# llama.cpp's converter makes control tokens of these. To DeepSeek they are text, which vLLM's tool
# parsers look for in an answer.
_TEXT_MARKERS = tuple(f"<\uff5c{name}" for name in ("tool", "fim", "User", "Assistant"))


def _is_special(token: str, kind: int) -> bool:
    return kind == TokenType.CONTROL and not token.startswith(_TEXT_MARKERS)


def build_tokenizer(metadata: dict[str, Any]) -> Any:
    def get(key: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", default)

    if get("model") != "gpt2" or get("pre") not in _SPLITS:
        raise LoadError(
            f"the GGUF's tokenizer ({get('model')}, {get('pre')}) is not {' or '.join(_SPLITS)}. "
            + _MEND
        )
    for key in ("tokens", "token_type", "merges"):
        if get(key) is None:
            raise LoadError(f"the GGUF's metadata has no tokenizer.ggml.{key}. {_MEND}")

    tokens = get("tokens")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(m.split(" ")) for m in get("merges")]))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[get("pre")]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=_is_special(token, kind))
            for token, kind in zip(tokens, get("token_type"), strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    roles = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding"}
    ids = {role: get(f"{key}_token_id") for role, key in roles.items()}
    built = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=metadata.get("tokenizer.chat_template"),
        clean_up_tokenization_spaces=False,
        **{role: tokens[index] for role, index in ids.items() if index is not None},
    )
    built.add_bos_token = get("add_bos_token", False)
    built.add_eos_token = get("add_eos_token", False)
    return built
