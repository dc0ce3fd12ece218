"""A server's command as people paste it. It is only read: no shell ever sees it."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePath

from ep_plugin.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_API_SERVER = re.compile(r"vllm\.entrypoints\.(openai\.api_server|launchers\.api_server[\w.]*)")
_SGLANG = re.compile(r"sglang(\.launch_server|\.cli\.main)?")
_END = re.compile(r"[\d&]?>.*|<|</dev/.*|[|&;]+")  # of a command, in a shell
_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)$", re.IGNORECASE)
_SECRET_FLAGS = ("--api-key", "--hf-token")
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_SWITCHES = {"", "0", "1", "true", "false"}  # as of HF_HUB_DISABLE_IMPLICIT_TOKEN
_HIDDEN = "***"


@dataclass
class Command:
    arguments: list[str] = field(repr=False)  # after the program; `serve` is one of them
    variables: dict[str, str] = field(repr=False)
    secrets: set[str] = field(repr=False)

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets - _SWITCHES, key=len, reverse=True):
            edge = "" if len(secret) >= 8 else r"[\w-]"  # a short one may be part of any word
            pattern = f"(?<!{edge}){re.escape(secret)}(?!{edge})" if edge else re.escape(secret)
            text = re.sub(pattern, _HIDDEN, text)
        return _URL_LOGIN.sub(_HIDDEN, text)


def read_command(given: Sequence[str]) -> Command:
    """Whatever stands before vLLM's name, such as `env` or `nohup`, counts only for its variables.
    No error quotes the command, which may hold secrets."""
    is_text = len(given) == 1
    # A backslash that was pasted along with its line's end arrives as a word, or as a space.
    words = _split(given[0]) if is_text else [w.lstrip() for w in given if w not in ("\\", " ")]
    start, first = _find_program(words)
    variables: dict[str, str] = {}
    for found in filter(None, map(_ASSIGNMENT.fullmatch, words[:start])):
        variables[found[1]] = _expand(found[2], variables) if is_text else found[2]
    arguments = words[first:]
    if is_text:
        arguments = [
            _expand(w, variables) for w in takewhile(lambda w: not _END.fullmatch(w), arguments)
        ]
    if not arguments:
        raise InputError("the command names no model. Paste all of it.")
    secrets = secrets_of(os.environ | variables) | _secrets_in(arguments)
    if is_text and any(word.startswith(("$", "`")) and word not in secrets for word in arguments):
        raise InputError(
            "the command needs a shell, for a `$(...)` or for a variable that is not exported. "
            "Give it without the quotes around it, so that yours fills that in."
        )
    return Command(arguments, variables, secrets)


def secrets_of(variables: Mapping[str, str]) -> set[str]:
    return {value for name, value in variables.items() if _SECRET_NAME.search(name)} - _SWITCHES


def _split(text: str) -> list[str]:
    joined = re.sub(r"\\[ \t]*\r?\n", "", re.sub(r"(?m)^\s*#.*\n?", "", text))
    lexer = shlex.shlex(joined, posix=True, punctuation_chars=";")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(takewhile("#".__ne__, lexer))
    except ValueError as error:
        raise InputError(
            f"the command cannot be split into words ({error}). Check its quotes."
        ) from None


def _expand(word: str, variables: dict[str, str]) -> str:
    known = os.environ | variables
    return _VARIABLE.sub(lambda m: known.get(m[1] or m[2], m[0]), re.sub("^~/", "$HOME/", word))


def _find_program(words: list[str]) -> tuple[int, int]:
    """Where it stands, and where its arguments start."""
    for index, word in enumerate(words):
        name, serves = PurePath(word).name, words[index + 1 : index + 2] == ["serve"]
        if _API_SERVER.fullmatch(word) or (
            serves and name in ("vllm", "vllm.entrypoints.cli.main")
        ):
            return index, index + 1
        if _SGLANG.fullmatch(name) and (serves or "." in name):
            raise InputError(
                "doctor reads only vLLM's commands; for SGLang, the plugin's start-up line says "
                "which parts are the plugin's."
            )
    raise InputError(
        "the command starts no vLLM server. Give `vllm serve MODEL ...` or `python -m "
        "vllm.entrypoints.openai.api_server ...` after `--`."
    )


def _secrets_in(arguments: list[str]) -> set[str]:
    """A flag may be abbreviated, or be a field of a dotted one, and --api-key takes many values."""
    secrets, is_secret = set(), False
    for word in arguments:
        if word.startswith("--"):
            flag, _, word = word.partition("=")
            flag = flag.replace("_", "-")
            is_short = len(flag) > 4 and any(known.startswith(flag) for known in _SECRET_FLAGS)
            is_secret = is_short or bool(_SECRET_NAME.search(flag))
        elif re.fullmatch(r"-[a-zA-Z]{1,4}(\..*)?", word):  # such as -tp
            is_secret = False
        if is_secret:
            secrets.add(word)
        inner = re.findall(r'"?([\w-]+)"?\s*:\s*"?([^",}\s]+)', word)  # of JSON, good or bad
        secrets |= {value for name, value in inner if _SECRET_NAME.search(name)}
    return secrets
