"""What a GGUF's tokenizer.ggml.pre stands for. All but Kimi's rule are as in llama.cpp."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    splits: tuple[str, ...]  # before merging. Each pattern splits what the last left.
    # The converter makes control tokens of some that are text to the model's own tokenizer, such as
    # the tool markers that a client looks for in an answer. These are not left out of answers.
    text_markers: str = ""
    whole_words: bool = False  # whether a piece that is a token needs no merges


# V2 takes the cased letters, less some blocks.
_V2_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{ab68}\x{10570}-\x{105bc}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)
_DEEPSEEK_MARKERS = (
    r"<\uff5c(?!(begin|end)\u2581of\u2581sentence|\u2581pad|place\u2581holder\u2581no).*\uff5c>"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?{_V2_LETTER}+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"\s+$",
    r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
)

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS_AND_SPACES}"
_GLM = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS_AND_SPACES}"
# The model's own rule. llama.cpp ends its words at combining marks, and not where the case changes.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_KIMI_WORD = "|".join(
    f"{_LEAD}{letters}{_CONTRACTION}?" for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
)
_KIMI = rf"\p{{Han}}+|{_KIMI_WORD}|\p{{N}}{{1,3}}|{_SIGNS_AND_SPACES}"

RULES = {
    "deepseek-llm": Rule(_DEEPSEEK_V2, _DEEPSEEK_MARKERS),
    "deepseek-v3": Rule(_DEEPSEEK_V3, _DEEPSEEK_MARKERS),
    "joyai-llm": Rule(_DEEPSEEK_V3, _DEEPSEEK_MARKERS),
    "glm4": Rule((_GLM,), r"<\|(begin|end)_of_box\|>", whole_words=True),
    "kimi-k2": Rule((_KIMI,), r"<\|tool_call\w+\|>|</?think>"),
    "qwen2": Rule((_QWEN,), r"<\|(fim_\w+|repo_name|file_sep)\|>"),
    "refact": Rule((r"\p{N}", _GPT2)),  # Granite's
}
