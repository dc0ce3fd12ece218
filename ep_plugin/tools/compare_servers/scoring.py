"""Has both servers score the same tokens, in prefill and in decode.

No request can make a server decode given tokens, and two servers that sample soon differ. So the
candidate scores a passage and continues it, and the baseline then scores the passage together with
that continuation.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from ep_plugin.errors import InputError, RunError
from ep_plugin.tools.compare_servers.client import Client, Score, Scores
from ep_plugin.tools.files import decode_text, read_text

SAMPLE = Path(__file__).with_name("sample.txt")
MAX_BYTES = 1 << 20
_FIX = "Give some tens of kilobytes of plain text, which are enough, or none to use the sample."
PASSAGE_TOKENS, ANSWER_TOKENS = 128, 32
BATCH_SIZES = (1, 4, 16)  # in turn, since the kernels depend on the number of tokens in a step
MIN_TOKENS, MIN_CONTEXT = 500, 32
_PIECE = 30_000  # characters, which stay below the number of tokens that /tokenize returns at most


class PassageBatch(NamedTuple):
    passages: list[list[int]]
    answer_tokens: int


class ScorePair(NamedTuple):
    baseline: Score
    candidate: Score


def read_texts(paths: Sequence[Path], prompts: Sequence[str]) -> list[str]:
    typed = [prompt.encode(errors="surrogateescape") for prompt in prompts]
    texts = [decode_text(data, "--prompt", MAX_BYTES, _FIX) for data in typed]
    texts += [read_text(path, MAX_BYTES, _FIX) for path in (paths if paths or typed else [SAMPLE])]
    texts = [text.replace("\r\n", "\n") for text in texts]
    if sum(len(text.encode()) for text in texts) > MAX_BYTES:
        raise InputError(f"the text as a whole is too large, at over {MAX_BYTES >> 20} MB. {_FIX}")
    return texts


def make_batches(servers: Sequence[Client], texts: Sequence[str]) -> list[PassageBatch]:
    """Cuts the texts into passages that fit every server, with their answers."""
    shortest = min(servers, key=lambda server: server.context)
    context = shortest.context
    if context < MIN_CONTEXT:
        raise InputError(
            f"{shortest} has a context of {context} tokens. Start it with a --max-model-len of "
            f"{MIN_CONTEXT} or more."
        )
    answer_tokens = min(ANSWER_TOKENS, context // 8)
    # The baseline must generate one token after the candidate's answer.
    length = min(PASSAGE_TOKENS, context - answer_tokens - 1)
    # A first token has no probability, so one alone has nothing to score.
    passages = [passage for passage in _passages(servers, texts, length) if len(passage) > 1]
    if (scored := sum(len(passage) - 1 for passage in passages)) < MIN_TOKENS:
        raise InputError(
            f"the text has {scored} tokens to score, and a verdict needs {MIN_TOKENS}. Give more, "
            "or none to use the sample."
        )
    batches: list[PassageBatch] = []
    sizes, start = cycle(BATCH_SIZES), 0
    while start < len(passages):
        batches.append(PassageBatch(passages[start : start + next(sizes)], answer_tokens))
        start += len(batches[-1].passages)
    return batches


def _passages(servers: Sequence[Client], texts: Sequence[str], length: int) -> Iterator[list[int]]:
    """Each starts as a prompt does: some models are lost without their BOS token."""
    marked, plain = (_tokenize(servers, "a", special) for special in (True, False))
    opening = marked[: marked.index(plain[0])]
    step = length - len(opening)
    for text in texts:
        for offset in range(0, len(text), _PIECE):
            tokens = _tokenize(servers, text[offset : offset + _PIECE])
            yield from (opening + tokens[at : at + step] for at in range(0, len(tokens), step))


def _tokenize(servers: Sequence[Client], text: str, special_tokens: bool = False) -> list[int]:
    tokens, *others = (server.tokenize(text, special_tokens) for server in servers)
    if any(other != tokens for other in others):
        raise InputError(
            "the servers have different tokenizers, so their probabilities cannot be compared. "
            "Start both with the same model and --tokenizer."
        )
    return tokens


def generate(candidate: Client, batch: PassageBatch) -> list[Scores]:
    generated = candidate.complete(batch.passages, batch.answer_tokens)
    if any(len(scores.answer) < 2 for scores in generated):
        raise RunError(
            f"{candidate} stopped before its first decode step. Start it without a limit on "
            "max_new_tokens."
        )
    return generated


def rescore(
    baseline: Client, batch: PassageBatch, generated: Sequence[Scores]
) -> tuple[list[ScorePair], list[ScorePair]]:
    """The pairs of prefill and of decode. An answer's first token comes from prefill but is not
    of the text, so it is in neither."""
    prompts = [
        passage + [score.token for score in scores.answer]
        for passage, scores in zip(batch.passages, generated, strict=True)
    ]
    prefill: list[ScorePair] = []
    decode: list[ScorePair] = []
    for theirs, ours in zip(baseline.complete(prompts, 1), generated, strict=True):
        prefill += map(ScorePair, theirs.prompt, ours.prompt)
        decode += map(ScorePair, theirs.prompt[len(ours.prompt) + 1 :], ours.answer[1:])
    return prefill, decode
