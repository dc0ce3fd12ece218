"""From a server's arguments to vLLM's configuration, by vLLM's own parser."""

import copy
import difflib
import os
from argparse import SUPPRESS, Action, ArgumentError, Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ep_plugin.checkpoints.gguf.paths import is_gguf
from ep_plugin.engines.vllm import compatibility
from ep_plugin.engines.vllm.dry_run import stand_ins
from ep_plugin.options import KEY, Options
from ep_plugin.tuning.gpus import Gpu

_SERVE = "serve"


@dataclass
class Parsed:
    args: Namespace | None = None  # without the arguments that vLLM rejects
    problems: list[str] = field(default_factory=list)
    additional_configs: list[object] = field(default_factory=list)  # of which the last counts


def parse(words: Sequence[str]) -> Parsed:
    """`words` follow the program's name. Where vLLM stops at the first bad one, this goes on."""
    parsed = Parsed()

    class Parser(FlexibleArgumentParser):
        def _get_values(self, action: Action, strings: list[str]) -> Any:
            try:
                value = super()._get_values(action, strings)
            except ArgumentError as error:
                parsed.problems.append(str(error))
                return SUPPRESS
            if action.dest == "additional_config":
                parsed.additional_configs.append(value)
            return value

        def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
            known, unknown = super().parse_known_args(args, namespace)
            parsed.problems += _name_unknown(unknown, list(self._option_string_actions))
            return known, []

        def error(self, message: str) -> NoReturn:
            raise ValueError(message)

    parser, has_subcommand = Parser(add_help=False), words[0] == _SERVE
    if has_subcommand:
        make_arg_parser(parser.add_subparsers(dest="subparser").add_parser(_SERVE, add_help=False))
    else:
        make_arg_parser(parser)
    try:
        parsed.args = args = parser.parse_args(list(words))
        if has_subcommand and args.model_tag is not None:
            args.model = args.model_tag
        validate_parsed_serve_args(args)
    except Exception as error:  # such as YAML's, for a --config file
        parsed.problems.append(explain(error))
    return parsed


def _name_unknown(words: list[str], known: list[str]) -> list[str]:
    """Without the values, since a misspelt flag may be that of a secret."""
    problems = []
    for flag in (word.partition("=")[0] for word in words if word.startswith("-")):
        like = difflib.get_close_matches(flag, known, 1, cutoff=0.8)
        problems.append(f"it has no flag {flag}{''.join(f', but it has {n}' for n in like)}")
    if words and not words[0].startswith("-"):
        problems.append("a word belongs to no flag, as when a value with spaces lacks its quotes")
    return problems


def explain(error: Exception) -> str:
    """pydantic's own text also shows the arguments of the class, with Hugging Face's token."""
    if callable(errors := getattr(error, "errors", None)):
        texts = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in errors())
        return " ".join("; ".join(texts).replace("Value error, ", "").split())
    return " ".join(str(error).split()) or type(error).__name__


def make_config(given: Namespace, options: Options, other_gpu: Gpu | None) -> Any:
    """It lacks the plugin's flag, with which a front end would also start to export metrics."""
    args = AsyncEngineArgs.from_cli_args(copy.deepcopy(given))
    extra = args.additional_config if isinstance(args.additional_config, dict) else {}
    args.additional_config = {KEY: False, **{k: v for k, v in extra.items() if k != KEY}}

    def create(final: Any) -> Any:
        return final.create_engine_config(UsageContext.OPENAI_API_SERVER, given.headless)

    # A platform sets variables here. For Ray, vLLM would look for a route to the internet.
    with mock.patch.dict(os.environ, VLLM_HOST_IP="127.0.0.1"), stand_ins.front_end(other_gpu):
        if not is_gguf(Path(str(args.model))):
            return create(args)
        with compatibility.known_gguf_packages(options):
            from ep_plugin.engines.vllm.gguf.arguments import configure
        return configure(args, create, download=False)
