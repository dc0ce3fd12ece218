"""Takes the metrics of a server's workers to its scrapes, from the front end."""

import os
import sys
from functools import wraps
from importlib import import_module
from typing import Any

from ep_plugin.engines.vllm import compatibility
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.stacks import caller
from ep_plugin.metrics import directory, endpoints, ray_relay
from ep_plugin.options import Metrics
from ep_plugin.runtime.flag import read_options

_EXECUTORS = "vllm.v1.executor.abstract"
_COPIED_TO_ACTORS = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def export_metrics(config: Any, metrics: Metrics) -> None:
    """For each process that makes an engine's configuration, before it starts any other."""
    log_as_vllm_does()
    parallel = config.parallel_config
    count, rank = (getattr(parallel, f"_api_process_{name}", 0) for name in ("count", "rank"))
    if count <= 1 or rank < 0:  # of several API servers, their parent starts the engines
        directory.create()
        if metrics.address is not None:
            host, port = metrics.address
            endpoints.listen(host, port + _port_offset(parallel))
        _prepare_for_ray(parallel)
    _join_api_server()


def watch_ray_executors() -> None:
    """The process that makes a Ray executor, usually an engine core, is the one that is connected
    to Ray. So it takes the pages of that executor's workers to the front end's directory."""
    executor = getattr(sys.modules.get(_EXECUTORS), "Executor", None)
    if executor is None or hasattr(executor.__init__, "relays_metrics"):
        return
    stock = executor.__init__

    @wraps(stock)
    def relay_and_init(self: Any, vllm_config: Any, *rest: Any, **more: Any) -> None:
        if self.uses_ray and vllm_config.parallel_config.data_parallel_backend != "ray":
            options = read_options(vllm_config.additional_config)
            if options is not None and options.metrics_settings.enabled:
                log_as_vllm_does()
                _relay_for_executor(vllm_config.parallel_config)
        stock(self, vllm_config, *rest, **more)

    relay_and_init.relays_metrics = True  # type: ignore[attr-defined]
    executor.__init__ = relay_and_init


def _prepare_for_ray(parallel: Any) -> None:
    os.environ.pop(ray_relay.VARIABLE, None)  # an earlier engine's
    if parallel.data_parallel_backend == "ray":
        # This process starts the engines as actors, and each hands its variables to its workers.
        os.environ[ray_relay.VARIABLE] = ray_relay.collect(directory.store_page)
        copied = [*os.environ.get(_COPIED_TO_ACTORS, "").split(","), ray_relay.VARIABLE]
        os.environ[_COPIED_TO_ACTORS] = ",".join(dict.fromkeys(filter(None, copied)))
    elif parallel.use_ray:
        import_module(_EXECUTORS)  # a forked core loads no plugins, and inherits this
        watch_ray_executors()


def _relay_for_executor(parallel: Any) -> None:
    """vLLM would also copy a variable of this process, but one of Ray's node would win over it."""
    channel = ray_relay.collect(directory.store_page)
    runtime = dict(parallel.ray_runtime_env or {})
    runtime["env_vars"] = {**runtime.get("env_vars", {}), ray_relay.VARIABLE: channel}
    parallel.ray_runtime_env = runtime


def _port_offset(parallel: Any) -> int:
    """Where one flag starts a front end for each rank."""
    if parallel.distributed_executor_backend == "external_launcher":
        return int(os.environ.get("LOCAL_RANK", 0))
    return int(parallel.data_parallel_rank) if caller(compatibility.SUPERVISED_FRAME) else 0


def _join_api_server() -> None:
    """vLLM's own hooks, endpoint plugins and --middleware, would each need a second flag."""
    module, name = compatibility.MIDDLEWARE_STEP.split(":")
    stock = getattr(sys.modules.get(module), name, None)
    if stock is None or hasattr(stock, "appends_metrics"):  # no API server, or done already
        return

    @wraps(stock)
    def add_middleware(args: Any, app: Any, *rest: Any, **more: Any) -> Any:
        app.add_middleware(endpoints.AppendMetrics)  # the innermost, so that the others cover it
        return stock(args, app, *rest, **more)

    add_middleware.appends_metrics = True  # type: ignore[attr-defined]
    setattr(sys.modules[module], name, add_middleware)
