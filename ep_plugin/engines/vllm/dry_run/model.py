"""Builds a model on the meta device, and has the load's own code decide about each MoE layer."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from ep_plugin.engines.vllm import formats, measuring, parts, routed_experts, support, worker
from ep_plugin.engines.vllm.compatibility import GGUF_FORMAT
from ep_plugin.engines.vllm.dry_run import stand_ins
from ep_plugin.engines.vllm.kept import Kept, why_kept
from ep_plugin.engines.vllm.prediction import (
    GATHER,
    LayerParts,
    count_nvidia_hosts,
    engine_kernels,
    measured_kernels,
)
from ep_plugin.engines.vllm.switch import register_layer
from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.runtime.connect import layer_of
from ep_plugin.runtime.description import KeptLayer, LayerSpec
from ep_plugin.runtime.planning import ExpertSpec, plugin_kernels
from ep_plugin.runtime.runtime import Runtime
from ep_plugin.runtime.trial.chooser import Choice
from ep_plugin.runtime.trial.verdict import Verdict
from ep_plugin.transports.facts import Site
from ep_plugin.tuning.gpus import Gpu


class _Recorder:
    """In place of a runtime, it keeps what the adapter says of the last layer."""

    last: LayerSpec | KeptLayer

    def add_layer(self, layer: LayerSpec, experts: None) -> SimpleNamespace:
        self.last = layer
        return SimpleNamespace(tuned=())

    def keep_layer(self, layer: KeptLayer) -> None:
        self.last = layer


class _State(worker.WorkerState):
    def __init__(self, config: Any, nvidia_hosts: int) -> None:
        super().__init__(config)
        self.recorder, self._nvidia_hosts = _Recorder(), nvidia_hosts

    def other_gpus(self, options: Options) -> list[Gpu]:
        return []

    def _start(self, options: Options) -> Runtime:
        return cast(Runtime, self.recorder)


class DryModel:
    def __init__(self, config: Any, site: Site, other_gpu: Gpu | None) -> None:
        """`site` has the ranks of one pipeline stage."""
        self._config, self._gpu, self._other_gpu = config, site.gpus[0], other_gpu
        self._state = _State(config, count_nvidia_hosts(site))
        self._layers: list[Any] = []
        self.refusals: list[str] = []  # those that no option of the plugin's changes

    def check_engine(self) -> None:
        with stand_ins.device(self._config, self._other_gpu):
            for check in support.ENGINE_CHECKS:
                if check is not support.check_device:  # `doctor` has checks of its own for that
                    self._noting(check)(self._config)

    def why_kept(self, options: Options) -> str | None:
        """As far as that is known with no layer."""
        with stand_ins.device(self._config, self._other_gpu):
            return parts.why_model_is_kept(self._config, options)

    def build(self, options: Options) -> None:
        register_layer(options)
        with self._as_a_worker(), torch.device("meta"):
            model = initialize_model(self._config)
        self._layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]

    def decide(self, options: Options) -> dict[LayerParts, list[int]]:
        """Each kind of layer, with the indices of its layers. It raises what a load would."""
        kinds: dict[LayerParts, list[int]] = {}
        checks = ("check_placement", "check_kept_kernels")
        noting: dict[str, Any] = {name: self._noting(getattr(support, name)) for name in checks}
        with (
            self._as_a_worker(),
            stand_ins.device(self._config, self._other_gpu),
            mock.patch.object(worker, "_latest", self._state),
            mock.patch.object(routed_experts, "read_options", lambda _: options),
            mock.patch.object(measuring, "measure", _left_to_the_load),
            mock.patch.multiple(support, **noting),
        ):
            parts.check_options(self._config, options)
            for layer in map(copy.copy, self._layers):
                spec = self._open(layer, options)
                kinds.setdefault(self._parts(layer, spec, options), []).append(spec.index)
        return kinds

    @contextmanager
    def _as_a_worker(self) -> Iterator[None]:
        with (
            stand_ins.first_rank(self._config, self._other_gpu),
            set_current_vllm_config(self._config),
            set_default_torch_dtype(self._config.model_config.dtype),
        ):
            yield

    def _noting(self, check: Callable[..., None]) -> Callable[..., None]:
        def run(*args: Any) -> None:
            try:
                check(*args)
            except LoadError as error:
                if error.args[0] not in self.refusals:
                    self.refusals.append(error.args[0])

        return run

    def _open(self, layer: Any, options: Options) -> LayerSpec | KeptLayer:
        layer.moe_config = moe = copy.deepcopy(layer.moe_config)
        layer.quant_method = layer._get_quant_method(layer.layer_name, layer.quant_config, moe)
        if reason := why_kept(layer):
            if self._gpu.arch == "cpu":
                self._noting(_pick_cpu_kernels)(layer)
            Kept(self._config, options, layer, reason).open(layer)
        else:
            layer._attachment.open(layer, None, "", layer._engine._reason if layer._engine else "")
        return self._state.recorder.last

    def _parts(self, layer: Any, spec: LayerSpec | KeptLayer, options: Options) -> LayerParts:
        moe, dtype = layer.moe_config, str(spec.shape.dtype).removeprefix("torch.")
        inner = moe.intermediate_size_per_partition
        weights = ExpertSpec(_format_of(layer), moe.hidden_dim, inner, dtype)
        if getattr(layer, "trial", None):
            kernels = measured_kernels(weights, self._gpu, spec.reason, os.environ)
        elif spec.reason:
            kernels = engine_kernels(weights, self._gpu, spec.reason, os.environ)
        else:
            asked = "requested" if options.experts == "plugin" else "the default"
            kernels = plugin_kernels(weights, self._gpu, asked)

        if isinstance(spec, KeptLayer):
            gathers = self._state.why_vllm_gathers(options) if spec.transport == GATHER else ""
            dispatches, theirs = False, spec.transport and (spec.transport, gathers or spec.reason)
        else:
            dispatches = spec.dispatches
            theirs = spec.borrowed and (GATHER, spec.borrowed.reason)
        owners: Any = (0,) * moe.num_local_experts
        if dispatches:
            in_turn = layer.expert_placement_strategy == "round_robin"
            owners = tuple(e % moe.ep_size for e in range(moe.num_experts)) if in_turn else None
        described = layer_of(spec.shape, kernels.takes_fp8, owners)
        is_kept = isinstance(spec, KeptLayer)
        return LayerParts(described, weights, kernels, dispatches, theirs or None, is_kept)


def _left_to_the_load(config: Any, options: Options, layer: Any, ours: Any, why: str) -> Choice:
    return Choice(Verdict(False, why), {})


def _pick_cpu_kernels(layer: Any) -> None:
    """A load refuses some of them. For a GPU, vLLM's choice needs more than a dry run has."""
    try:
        method = stand_ins.stock_method(
            layer, layer.layer_name, layer.quant_config, layer.moe_config
        )
    except (NotImplementedError, ValueError) as error:
        raise LoadError(
            f"vLLM has no experts for this layer on the CPU ({error}). Serve it on GPUs."
        ) from None
    kind: Any = getattr(method, "experts_cls", None)
    layer.quant_method.moe_kernel = kind and SimpleNamespace(fused_experts=object.__new__(kind))


def _format_of(layer: Any) -> str:
    """As a profile names it, or empty for one that only vLLM knows."""
    quant = layer.quant_config
    if quant is not None and quant.get_name() == GGUF_FORMAT:
        stored = quant.weights.experts[layer.layer_name]
        return "+".join(dict.fromkeys(stored[r].format.name for r in ("gate", "up", "down")))
    with suppress(formats.ForeignFormat):
        choice = formats.weight_format(layer, layer.layer_name, quant, layer.moe_config)
        return formats.format_of(choice).name
    return ""
