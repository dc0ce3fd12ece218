"""The experts' tiles as something to tune. Ranks have like shares, so rank 0 speaks for all."""

from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from typing import TypeVar

from ep_plugin.errors import InputError
from ep_plugin.formats import is_gguf
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.tools.ranks.local_ranks import LocalRanks
from ep_plugin.tools.tuner.evidence import KernelConfig, TuningPoint, TuningStudy, first_with_same
from ep_plugin.tools.tuner.request import TuneRequest
from ep_plugin.tools.tuner.tiles import TileBench
from ep_plugin.tuning import Key, Tier
from ep_plugin.tuning.profile_use import ExpertKey, choose

T = TypeVar("T")


class ExpertTiles:
    def __init__(self, request: TuneRequest, local: LocalRanks, wire: str) -> None:
        self._request, self._local, self._wire = request, local, wire

    def why_not(self) -> str | None:
        """Such as a format that this GPU lacks. That need not keep the transport from its turn."""

        def make_weights() -> str | None:
            try:
                return self._bench.no_tiles
            except InputError as error:
                return f"no tiles are tuned: {error}"

        world, model = self._local.world, self._local.setup.workload.model
        kernels = world.kernels(model, world.options)
        if kernels.owner == "engine" and kernels.no_tiles:  # so no trial at load can choose ours
            return (
                f"no tiles are tuned, as {kernels.no_tiles}. For a server with "
                '"experts": "plugin", give --experts plugin'
            )
        if world.device.type != "cuda":
            return "experts have no tiles on a CPU"
        if model.dtype != "bfloat16":
            return f"tiles are tuned only for bfloat16, and this model has {model.dtype}"
        return self._on_rank_0(make_weights)

    def why_no_choice(self) -> str | None:
        """Why the tuned experts are not timed against the engine's."""
        if is_gguf(self.format()):
            return "GGUF experts are always the plugin's, so they are not timed against vLLM's"
        if self._on_rank_0(lambda: find_spec("vllm") is None):
            return "vLLM is not installed, so the plugin's experts are not timed against its own"
        return None

    def format(self) -> str:
        return self._on_rank_0(lambda: self._bench.format)

    def limits(self) -> set[int]:
        return set()

    def study(self, key: Key, min_tokens: int, tokens: int) -> TuningStudy | str:
        """Or why there is none."""

        def reference(count: int) -> KernelConfig | str:
            return self._bench.why_not(count) or KernelConfig(tiles=self._bench.reference(count))

        found, min_tokens = self._on_rank_0(
            lambda: (reference(tokens), first_with_same(reference, min_tokens, tokens))
        )
        if isinstance(found, str):
            return found
        point = TuningPoint("experts", key, min_tokens, tokens, found, "table")
        given = self._from_profile(key, tokens) if self._request.profile else None
        return TuningStudy(point, candidate=given)

    def _from_profile(self, key: Key, tokens: int) -> KernelConfig:
        assert self._request.profile is not None
        model, profile = self._local.setup.workload.model, load_profile(self._request.profile)
        layer = ExpertKey(model.num_experts, model.intermediate, self.format())
        (use,) = choose(self._local.world.options, [Tier(key, tokens, tokens)], (), profile, layer)
        if not use.tiles:
            raise InputError(
                f"--profile has no candidate for {tokens} tokens: {use.reason}. "
                "See `ep-plugin profiles show` for what it has."
            )
        return KernelConfig(tiles=use.tiles[0].tiles)

    @cached_property
    def _bench(self) -> TileBench:
        return TileBench(self._local.setup, self._request.format, self._wire)

    def _on_rank_0(self, action: Callable[[], T]) -> T:
        self._local.world.started = False  # the weights take their time
        return self._local.world.from_rank_0(action)
