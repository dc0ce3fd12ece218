"""The hooks by which each kind of process finds the flag: a front end, an engine core or a worker.

They are installed before the flag is known, and import the rest of the plugin only if it is on.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ep_plugin.checkpoints.gguf.paths import is_gguf
from ep_plugin.engines.vllm import compatibility, core_watch, export, patches, server_exit
from ep_plugin.runtime.flag import read_options

_front_end_pid: int | None = None  # of the process that made the configuration
_not_cached: dict[str, Exception] = {}  # vLLM's errors by name, until the flag is known


def install() -> None:
    patches.CREATE_CONFIG.wrap_if_loaded(_create_config)
    patches.OFFLINE_PATH.wrap_if_loaded(_offline_path)
    patches.SERVE_COMMAND.wrap_if_loaded(server_exit.serve)
    patches.EXECUTOR_INIT.wrap_if_loaded(_init_executor)
    patches.WORKER_INIT.wrap_if_loaded(_init_worker)


def _offline_path(stock: Callable[..., Any], model: Any, /, *rest: Any, **more: Any) -> Any:
    try:
        return stock(model, *rest, **more)
    except (OSError, ValueError) as error:
        if is_gguf(Path(model)):
            _not_cached[str(model)] = error
            return model
        raise


def _create_config(stock: Callable[..., Any], args: Any, /, *rest: Any, **more: Any) -> Any:
    global _front_end_pid
    options = read_options(args.additional_config)
    names = (str(args.model), str(args.tokenizer))
    held = [_not_cached.pop(name) for name in names if name in _not_cached]
    if options is None:
        if held:
            raise held[0]
        return stock(args, *rest, **more)
    compatibility.check_front_end(options)
    if is_gguf(Path(str(args.model))):
        with compatibility.known_gguf_packages(options):
            from ep_plugin.engines.vllm.gguf.arguments import configure
        config = configure(args, lambda changed: stock(changed, *rest, **more))
    else:
        config = stock(args, *rest, **more)
    if options.metrics_settings.enabled:
        export.export_metrics(config, options.metrics_settings)
    server_exit.watch_server_process()
    _front_end_pid = os.getpid()
    with compatibility.blaming_vllm(options):  # a fork loads no plugins, and inherits these
        patches.EXECUTOR_INIT.wrap(_init_executor)
        patches.WORKER_INIT.wrap(_init_worker)
    return config


def _init_executor(
    stock: Callable[..., None], executor: Any, /, vllm_config: Any, *rest: Any, **more: Any
) -> None:
    options = read_options(vllm_config.additional_config)
    if options is not None:
        if executor.uses_ray and options.metrics_settings.enabled:
            export.relay_for_executor(vllm_config.parallel_config)
        parallel = vllm_config.parallel_config
        if os.getpid() != _front_end_pid and not server_exit.outlives_ranks(parallel):
            with compatibility.blaming_vllm(options):
                core_watch.watch_this_core()
    stock(executor, vllm_config, *rest, **more)


def _init_worker(stock: Callable[[Any], None], wrapper: Any) -> None:
    stock(wrapper)
    options = read_options(wrapper.vllm_config.additional_config)
    if options is not None:
        with compatibility.known_vllm(options):
            from ep_plugin.engines.vllm.worker import state_of

            state_of(wrapper.vllm_config).hook(wrapper.worker, options)
