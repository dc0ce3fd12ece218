"""Gives all ranks one verdict for each kind of layer.

The first rank that comes to a kind reads its cache or measures, and the others take its answer. So
no rank waits for one that may never build such a layer, pipeline stages agree although they share
no layer, and ranks on one GPU do not disturb each other.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import torch

from ep_plugin.errors import LoadError, WrongResult, lacks_memory
from ep_plugin.ops.device import describe
from ep_plugin.runtime.description import EngineSpec
from ep_plugin.runtime.trial import cache, setting
from ep_plugin.runtime.trial.cache import Entry, Key
from ep_plugin.runtime.trial.case import Case
from ep_plugin.runtime.trial.contender import first_line
from ep_plugin.runtime.trial.verdict import Verdict
from ep_plugin.tuning.gpus import Gpu

logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    verdict: Verdict
    key: Key
    load: str = ""  # the same on all its ranks

    @contextmanager
    def probation(self) -> Iterator[None]:
        """For the first calls of our kernels in the server. By then the weights have their layout,
        so if they fail there after all, only the next start can take the engine's."""
        with cache.probation(self.key, self.load) as mark:
            try:
                yield
            except WrongResult as error:
                mark()
                raise _after_all(error.args[0]) from error
            except Exception as error:
                if isinstance(error, LoadError | OSError) or lacks_memory(error):
                    raise  # which say nothing of the kernels
                mark()
                raise _after_all(f"{first_line(error)}.") from error


def _after_all(cause: str) -> LoadError:
    return LoadError(
        f"the plugin's experts passed their trial, and then failed in the server: {cause} "
        f'Set "experts": "engine", or start again if {cache.folder()} is kept and writable.'
    )


class _Answer(msgspec.Struct):
    entry: Entry
    source: str  # for the log


class Chooser:
    def __init__(self, engine: EngineSpec, device: torch.device) -> None:
        """All ranks make theirs together. Nothing afterwards needs them all."""
        self._engine, gpu = engine, describe(device)
        self._machine = setting.machine(gpu) | {k: str(v) for k, v in engine.facts.items()}
        stage, own = engine.own_stage, (gpu, self._machine, cache.failed_probations())
        shared = engine.ranks.share((uuid.uuid4().hex, stage.number, *own))
        self._load = shared[0][0]  # as the ranks' store outlives a load
        self._failed = {
            digest: f"{path} of rank {rank}"
            for rank, (*_, marks) in enumerate(shared)
            for digest, path in marks.items()
        }
        of_stage = [(its, facts) for _, number, its, facts, _ in shared if number == stage.number]
        self.other_gpus: list[Gpu] = [its for its, _ in of_stage if its != gpu]  # in this stage
        self._unlike = _difference([facts for _, facts in of_stage])
        self._choices: dict[str, Choice] = {}

    def choose(self, case: Case, peer: Key, measure: Callable[[], Verdict]) -> Choice:
        """`peer` has what else decides which of the engine's kernels run, and how."""
        shape = case.shape
        sizes = (shape.hidden, case.inner, shape.num_experts, shape.topk)
        kind = {
            "layer": "{} x {} for {} experts, top {}".format(*sizes),
            "format": f"{case.format.word} with {shape.dtype} and a limit of {case.swiglu_limit}",
            **peer,
        }
        # The name is equal on all ranks that have the layer, whatever their flags and variables.
        name = cache.digest(self._machine | kind)
        if name not in self._choices:
            with self._engine.activity.during("the choice of expert kernels", "untimed"):
                answer = self._agree(name, kind, case, measure)
            entry = answer.entry
            is_kept = entry.verdict.lasting and (
                cache.load(entry.key) == entry.verdict or cache.save(entry)
            )
            self._announce(case, answer, is_kept)
            self._choices[name] = Choice(entry.verdict, entry.key, self._load)
        return self._choices[name]

    def _agree(self, name: str, kind: Key, case: Case, measure: Callable[[], Verdict]) -> _Answer:
        if self._unlike:
            verdict = Verdict(False, f"no rank can measure for all: {self._unlike}", lasting=False)
            return _Answer(Entry({}, verdict), "not measured")

        def find() -> bytes:
            calls = f"{case.rows} of {case.shape.capacity}, in graphs up to {case.graph_rows}"
            tiles = [(span.min_tokens, span.max_tokens, span.tiles) for span in case.tiles]
            key = {**self._machine, **kind, "rows": calls, "tiles": str(tiles)}
            key["wire"] = str(case.dispatches and case.shape.sent.dtype)
            return msgspec.json.encode(self._find(key | setting.surroundings(), measure))

        answer = self._engine.ranks.once(f"ep-plugin/{self._load}/{name}", find)
        return msgspec.json.decode(answer, type=_Answer)

    def _find(self, key: dict[str, str], measure: Callable[[], Verdict]) -> _Answer:
        if mark := self._failed.get(cache.digest(key)):
            verdict = Verdict(False, "the plugin's failed in an earlier start", lasting=False)
            return _Answer(Entry(key, verdict), f"delete {mark} to try them again")
        if cached := cache.load(key):
            return _Answer(Entry(key, cached), "from the cache")
        began, verdict = time.monotonic(), measure()
        source = f"found by rank {self._engine.ranks.rank} in {time.monotonic() - began:.0f} s"
        return _Answer(Entry(key, verdict), source)

    def _announce(self, case: Case, answer: _Answer, is_kept: bool) -> None:
        if self._engine.own_stage.ranks.rank != 0:
            return
        verdict, engine = answer.entry.verdict, self._engine.wording.engine
        owner, pin = ("the plugin's", "plugin") if verdict.ours else (f"{engine}'s", "engine")
        times = ", ".join(f"{p.rows}: {p.ours_us:.0f}/{p.theirs_us:.0f}" for p in verdict.points)
        sentences = (
            f"auto takes {owner} {case.format.word} experts ({answer.source}): {verdict.reason}",
            times and f"Microseconds by tokens, the plugin's/{engine}'s: {times}",
            f"This is kept in {cache.path_of(answer.entry.key)}" if is_kept else "It is not cached",
            f'To pin the choice, set "experts": "{pin}"',
        )
        level = logging.INFO if verdict.points else logging.WARNING
        logger.log(level, "ep-plugin: %s.", ". ".join(filter(None, sentences)))


def _difference(machines: list[Mapping[str, str]]) -> str | None:
    for name in machines[0]:
        if len(values := dict.fromkeys(machine.get(name) for machine in machines)) > 1:
            return f"they differ in {name} ({' and '.join(map(str, values))})"
    return None
