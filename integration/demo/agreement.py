"""How far a server's log-probabilities are from those of transformers in FP32."""

import random
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from integration.demo.server import Server

PROMPT_LENGTHS = (2, 5, 9, 17, 30, 43, 61, 77, 96, 113, 128, 150)
ANSWER_TOKENS = 24  # for the first prompt; each later one gets four more
MEDIAN_LIMIT = 0.03  # for BF16 weights


@dataclass(frozen=True)
class Gaps:
    """Absolute differences in log-probability, over `tokens` tokens."""

    tokens: int
    median: float
    p90: float

    @classmethod
    def of(cls, gaps: list[float]) -> "Gaps":
        return cls(len(gaps), statistics.median(gaps), statistics.quantiles(gaps, n=10)[-1])


def measure_agreement(
    server: Server, reference: Path, lengths: Sequence[int] = PROMPT_LENGTHS
) -> dict[str, Gaps]:
    """Sends concurrent requests of unequal length, and scores their prompts ("prefill") and the
    tokens that the server sampled for them ("decode")."""
    draw = random.Random(0)
    prompts = [[draw.randrange(256) for _ in range(length)] for length in lengths]

    def ask(index: int) -> dict[str, Any]:
        return server.complete(
            prompts[index],
            ANSWER_TOKENS + 4 * index,
            temperature=1,
            seed=index,
            logprobs=0,
            prompt_logprobs=0,
        )

    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(ask, range(len(prompts))))

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        reference, dtype=torch.float32, experts_implementation="eager"
    )
    prefill: list[float] = []
    decode: list[float] = []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor(prompt + answer["token_ids"])
        with torch.no_grad():
            wanted = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        scored = zip(answer["prompt_logprobs"][1:], prompt[1:], strict=True)
        got = [row[str(token)]["logprob"] for row, token in scored]
        got += answer["logprobs"]["token_logprobs"]
        gaps = (torch.tensor(got) - wanted[:, 0]).abs().nan_to_num(nan=float("inf")).tolist()
        prefill += gaps[: len(prompt) - 1]
        decode += gaps[len(prompt) - 1 :]
    return {"prefill": Gaps.of(prefill), "decode": Gaps.of(decode)}
