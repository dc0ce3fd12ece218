"""Stands before a worker's calls that replace, discard or save its weights.

It refuses those that cannot be done right, before they change anything, and counts the others for
EPLB.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.model_loader.reload import weight_update_active

from ep_plugin.engines.seam import Patch
from ep_plugin.engines.vllm import compatibility, patches
from ep_plugin.engines.vllm.moves import Loaded, MoveGuard
from ep_plugin.errors import LoadError

# They write through the model's loaders. vLLM itself refuses EPLB with some of the others.
_TRANSFERS_BY_EXPERT = ("nccl", "ipc", "sparse_nccl", "nccl_m2n", "inproc")
_WITHOUT_EPLB = "or serve without --enable-eplb"

_Refusals = Iterator[tuple[str, str]]  # what is refused, and the fix

_executor = threading.local()


def note_executor_loop(stock: Callable[[Any], None], process: Any) -> None:
    _executor.is_calling = True
    stock(process)


class ReloadGuard:
    def __init__(self, worker: Any, keeps_layers: Callable[[], bool] = bool) -> None:
        self._keeps_layers = keeps_layers
        self._worker, self._config = worker, worker.vllm_config
        self._balanced = self._config.parallel_config.enable_eplb
        self._reloads, self._is_guarding = 0, False
        self._guard(patches.RELOAD, self._reload_refusals, True)
        for patch in patches.UPDATES:
            self._guard(patch, self._update_refusals, True)
        for patch in patches.SAVES:
            self._guard(patch, self._save_refusals, False)
        self._guard(patches.SLEEP, self._sleep_refusals, False)
        if self._balanced:
            state = worker.model_runner.eplb.state
            MoveGuard(state, self._loaded)
            patches.EPLB_ADD_MODEL.wrap(self._add_model, state)

    def _add_model(self, stock: Callable[..., Any], model: Any, *rest: Any, **more: Any) -> Any:
        patches.LOAD_WEIGHTS.wrap(self._count_load, model)
        return stock(model, *rest, **more)

    def _count_load(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._reloads += not (self._is_guarding or self._loaded().unfinished)
        return stock(*args, **kwargs)

    def _guard(self, patch: Patch, check: Callable[..., _Refusals], counts: bool) -> None:
        def guarded(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            for what, fix in check(*args, **kwargs):
                return _refuse(f"{what} is not supported, and nothing was changed. {fix}.")
            self._reloads += counts  # also one that fails here, as it may succeed on other ranks
            self._is_guarding = True
            try:
                return stock(*args, **kwargs)
            finally:
                self._is_guarding = False

        patch.wrap(guarded, self._worker)

    def _reload_refusals(
        self,
        weights_iterator: object = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> _Refusals:
        yield from self._model_refusals()
        if self._balanced and not is_checkpoint_format:
            what = "reloading weights in kernel format under EPLB, which moves experts among ranks,"
            yield what, f"Send them in checkpoint format, {_WITHOUT_EPLB}"
        from_a_peer = self._config.load_config.load_format == "modelexpress"
        if self._balanced and from_a_peer and weights_iterator is None:
            what = "reloading through --load-format modelexpress under EPLB"
            yield what, f"Use another --load-format, {_WITHOUT_EPLB}"

    def _update_refusals(self) -> _Refusals:
        yield from self._model_refusals()
        transfer = self._config.weight_transfer_config
        backend = transfer and transfer.backend
        if self._balanced and backend and backend not in _TRANSFERS_BY_EXPERT:
            what = f"the weight transfer back end {backend} under EPLB"
            yield what, f"Use one of {', '.join(_TRANSFERS_BY_EXPERT)}, {_WITHOUT_EPLB}"

    def _model_refusals(self) -> _Refusals:
        if self._config.model_config.quantization == compatibility.GGUF_FORMAT:
            yield "replacing the weights of a GGUF", "Restart the server with the new file"
        if self._balanced and self._keeps_layers() and self._experts_have_moved():
            what = "reloading layers on vLLM's own path, whose loader does not follow EPLB's moves,"
            yield what, f"Restart the server with the new weights, {_WITHOUT_EPLB}"
        if self._balanced and any(layer.loads_stacks for layer in self._layers()):
            what = "reloading a model that loads each rank's experts as one tensor, under EPLB,"
            yield what, f"Restart the server with the new weights, {_WITHOUT_EPLB}"

    def _sleep_refusals(self, level: int = 1) -> _Refusals:
        if level == 2:  # which discards the weights, so that only a reload can follow
            for what, _ in self._model_refusals():
                yield f"sleep at level 2, which needs {what.rstrip(',')},", "Use level 1"

    def _save_refusals(self, *args: Any, **kwargs: Any) -> _Refusals:
        """Such a file holds a rank's experts in their present order and layout, and records
        neither."""
        methods = (layer.quant_method for layer in self._layers())
        if any(getattr(method, "has_changed_layout", False) for method in methods):
            what = "saving experts that the plugin has converted for its kernels"
            yield what, 'Save them from a server with "experts": "engine"'
        if self._balanced and self._experts_have_moved():
            fix = "Save them from a server without --enable-eplb, or from one that has just started"
            yield "saving the weights after EPLB has moved experts", fix

    def _experts_have_moved(self) -> bool:
        state = self._worker.model_runner.eplb.state
        for each in state.model_states.values():
            model, now = each.model, each.physical_to_logical_map.cpu()
            first = state.build_initial_global_physical_to_logical_map(
                model.num_routed_experts, model.num_redundant_experts
            )
            if (now != torch.tensor(first, device="cpu")).any():
                return True
        return False

    def _layers(self) -> list[Any]:
        runners = self._config.compilation_config.static_forward_context.values()
        layers = (getattr(runner, "routed_experts", None) for runner in runners)
        return [layer for layer in layers if hasattr(layer, "writes")]

    def _loaded(self) -> Loaded:
        unfinished = weight_update_active() or self._worker.has_incomplete_weight_update()
        return Loaded(self._reloads, sum(layer.writes for layer in self._layers()), unfinished)


def _refuse(message: str) -> None:
    """vLLM's executor stops reading its workers' replies at the first error, and would take the
    unread ones for the replies to its next call. So only the worker that it reads last raises."""
    is_last = get_tp_group().is_last_rank and get_pp_group().is_last_rank
    if not hasattr(_executor, "is_calling") or is_last:
        raise LoadError(message)
