"""Asks one vLLM server for tokens and their log-probabilities, at the given address only."""

import json
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec

from ep_plugin.errors import InputError, RunError
from ep_plugin.metrics import catalogue
from ep_plugin.text import printable
from ep_plugin.tools.http import RequestError, fetch_all, metrics_url, send

T = TypeVar("T")

GIVE_THE_SERVER = "Give the address of vLLM's own API server."
CLAMPED = -9999.0  # what vLLM sends for a log-probability of minus infinity

# The model's own distribution, whatever its generation_config.json says.
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
_SAMPLING |= {"presence_penalty": 0, "frequency_penalty": 0, "seed": 0}


class Score(NamedTuple):
    token: int
    logprob: float
    best: int  # the most likely token in its place


class Scores(NamedTuple):
    prompt: list[Score]  # of all tokens but the first
    answer: list[Score]


class ModelCard(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    root: str | None = None  # the folder or hub name that it was loaded from
    parent: str | None = None  # of a LoRA adapter


class _Models(msgspec.Struct):
    data: list[ModelCard]


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Logprob(msgspec.Struct):
    logprob: float | None


class _AnswerLogprobs(msgspec.Struct):
    top_logprobs: list[dict[str, float | None]]  # by "token_id:N"


class _Choice(msgspec.Struct):
    index: int
    token_ids: list[int] | None = None
    logprobs: _AnswerLogprobs | None = None
    prompt_logprobs: list[dict[str, _Logprob] | None] | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class Client:
    def __init__(self, role: str, address: str, timeout_s: float, api_key: str = "") -> None:
        parts = urlsplit(metrics_url(address))
        if parts.query:
            raise InputError(f"the {role}'s address has a query. An example: localhost:8000")
        api_key = api_key.strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError(f"the {role}'s API key is not one line of ASCII. Copy it again.")
        root = parts.path.removesuffix("/metrics").removesuffix("/v1")
        self.url = parts._replace(path=root).geturl()
        self.role, self.timeout_s, self.api_key = role, timeout_s, api_key

    def __str__(self) -> str:
        return f"the {self.role} ({self.url})"

    @cached_property
    def model(self) -> ModelCard:
        """vLLM lists its one model once for each served name."""
        cards = [card for card in self._ask("/v1/models", _Models).data if not card.parent]
        if len({card.root for card in cards}) != 1 or not cards[0].max_model_len:
            raise InputError(f"{self} does not list one model with its length. {GIVE_THE_SERVER}")
        return cards[0]

    @property
    def context(self) -> int:
        return self.model.max_model_len or 0

    def has_plugin(self) -> bool:
        (page,) = fetch_all([f"{self.url}/metrics"], self.timeout_s).values()
        if isinstance(page, RequestError):
            raise RunError(
                printable(f"{self.url}/metrics {page} ")
                + "That page shows whether the plugin is on; --no-plugin-check does without it."
            )
        return f"\n{catalogue.INFO.name}{{" in f"\n{page}"

    def tokenize(self, text: str, special_tokens: bool = False) -> list[int]:
        body = {"model": self.model.id, "prompt": text, "add_special_tokens": special_tokens}
        return self._ask("/tokenize", _Tokens, body).tokens

    def complete(self, prompts: Sequence[list[int]], answer_tokens: int) -> list[Scores]:
        """Sends the prompts together. The answers are sampled, and do not stop early."""
        body = {"model": self.model.id, "prompt": prompts, "max_tokens": answer_tokens, **_SAMPLING}
        body |= {"prompt_logprobs": 1, "logprobs": 1, "ignore_eos": True}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        body["cache_salt"] = secrets.token_hex(16)  # so that nothing comes from the prefix cache
        choices = self._ask("/v1/completions", _Completion, body).choices
        choices.sort(key=lambda choice: choice.index)
        try:
            return [self._scores(*pair) for pair in zip(prompts, choices, strict=True)]
        except (KeyError, ValueError):
            raise RunError(
                f"{self} did not return a log-probability for every token. {GIVE_THE_SERVER}"
            ) from None

    def _scores(self, prompt: list[int], choice: _Choice) -> Scores:
        prompt_rows = [
            {token: entry.logprob for token, entry in (row or {}).items()}
            for row in choice.prompt_logprobs or ()
        ]
        answer_rows = choice.logprobs.top_logprobs if choice.logprobs else []
        return Scores(
            [self._score(*pair) for pair in zip(prompt[1:], prompt_rows[1:], strict=True)],
            [self._score(*pair) for pair in zip(choice.token_ids or (), answer_rows, strict=True)],
        )

    def _score(self, token: int, row: dict[str, float | None]) -> Score:
        logprobs = {}
        for name, logprob in row.items():
            if logprob is None or not CLAMPED < logprob < float("inf"):
                raise self._not_finite()
            if logprob > 1e-3:
                raise InputError(
                    f"{self} returns logits, not log-probabilities. Start it without "
                    "--logprobs-mode."
                )
            logprobs[int(name.removeprefix("token_id:"))] = logprob
        return Score(token, logprobs[token], max(logprobs, key=logprobs.__getitem__))

    def _not_finite(self) -> RunError:
        return RunError(
            f"{self} computed NaN or infinite log-probabilities, so its model's output is wrong. "
            "Do not serve with it, and see its log."
        )

    def _ask(self, path: str, reply_type: type[T], body: object = None) -> T:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        data = None if body is None else msgspec.json.encode(body)
        try:
            status, data = send(self.url + path, self.timeout_s, GIVE_THE_SERVER, headers, data)
        except RequestError as error:
            raise RunError(printable(f"{path} of {self} {error}")) from None
        if status != 200:
            raise self._refusal(path, status, data)
        try:
            return msgspec.convert(json.loads(data), reply_type)  # msgspec's parser takes no NaN
        except (ValueError, msgspec.ValidationError):
            raise RunError(
                f"{self} does not answer {path} as vLLM does. {GIVE_THE_SERVER}"
            ) from None

    def _refusal(self, path: str, status: int, data: bytes) -> Exception:
        if status in (401, 403):
            what = "refuses the API key" if self.api_key else "needs an API key"
            return InputError(
                f"{self} {what}. Give it in VLLM_API_KEY or --api-key, and in "
                "--candidate-api-key if the candidate has another."
            )
        try:
            said = str(json.loads(data)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return RunError(f"{self} answers {path} with HTTP status {status}. {GIVE_THE_SERVER}")
        if "not JSON compliant" in said:  # vLLM fails to encode its own reply
            return self._not_finite()
        fix = "See its log."
        if "logprobs" in said:
            fix = "It must allow prompt_logprobs, with --max-logprobs of 1 or more."
        said = printable(said[:300].rstrip("."))
        return RunError(f"{self} refuses {path} with HTTP status {status}: {said}. {fix}")
