"""Batches of requests, and how fast a server answers them."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from integration.demo.server import Server

FIRST_TOKEN_REQUESTS = 5  # in each repeat


@dataclass(frozen=True)
class Timing:
    answers: list[list[int]]
    seconds: float

    @property
    def tokens_per_s(self) -> float:
        return sum(map(len, self.answers)) / self.seconds


@dataclass(frozen=True)
class RequestLoad:
    vocabulary: int
    prompt_tokens: int
    output_tokens: int
    long_prompt_tokens: int  # for the time to first token

    def prompts(self, count: int, seed: int) -> list[list[int]]:
        draw = random.Random(f"{count} {seed}")
        return [draw.choices(range(self.vocabulary), k=self.prompt_tokens) for _ in range(count)]

    def run(self, server: Server, concurrency: int, seed: int) -> Timing:
        """Sends the requests together, and times them from the first sent to the last answered."""
        prompts = self.prompts(concurrency, seed)

        def ask(index: int) -> list[int]:
            sampling = dict(temperature=1, seed=seed * concurrency + index)
            answer = server.complete(prompts[index], self.output_tokens, **sampling)
            return list(answer["token_ids"])

        with ThreadPoolExecutor(concurrency) as pool:
            start = time.perf_counter()
            answers = list(pool.map(ask, range(concurrency)))
            return Timing(answers, time.perf_counter() - start)

    def first_token_ms(self, server: Server, seed: int) -> float:
        """The median over long prompts, each sent alone and answered with one token."""
        draw, times = random.Random(f"long {seed}"), []
        for _ in range(FIRST_TOKEN_REQUESTS):
            prompt = draw.choices(range(self.vocabulary), k=self.long_prompt_tokens)
            start = time.perf_counter()
            server.complete(prompt, 1, temperature=0, return_token_ids=False)
            times.append(1e3 * (time.perf_counter() - start))
        return statistics.median(times)

    def log_probabilities(self, server: Server) -> list[float]:
        """Of one fixed prompt's tokens."""
        (prompt,) = self.prompts(1, seed=0)
        rows = server.complete(prompt, 1, prompt_logprobs=0)["prompt_logprobs"]
        scored = zip(rows[1:], prompt[1:], strict=True)
        return [row[str(token)]["logprob"] for row, token in scored]
