"""Takes the metrics of a server's workers to its scrapes, from the front end."""

import os
from collections.abc import Callable
from typing import Any

from ep_plugin.engines.vllm import patches
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.server_exit import is_supervised
from ep_plugin.metrics import directory, endpoints, ray_relay
from ep_plugin.options import Metrics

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
    patches.MIDDLEWARE.wrap_if_loaded(_add_middleware)  # in an API server


def relay_for_executor(parallel: Any) -> None:
    """Takes the pages of a Ray executor's workers to the front end's directory. vLLM would also
    copy a variable of this process to them, but one of Ray's node would win over it."""
    if parallel.data_parallel_backend != "ray":
        log_as_vllm_does()
        channel = ray_relay.collect(directory.store_page)
        runtime = dict(parallel.ray_runtime_env or {})
        runtime["env_vars"] = {**runtime.get("env_vars", {}), ray_relay.VARIABLE: channel}
        parallel.ray_runtime_env = runtime


def _prepare_for_ray(parallel: Any) -> None:
    os.environ.pop(ray_relay.VARIABLE, None)  # an earlier engine's
    if parallel.data_parallel_backend == "ray":
        # This process starts the engines as actors, and each hands its variables to its workers.
        os.environ[ray_relay.VARIABLE] = ray_relay.collect(directory.store_page)
        copied = [*os.environ.get(_COPIED_TO_ACTORS, "").split(","), ray_relay.VARIABLE]
        os.environ[_COPIED_TO_ACTORS] = ",".join(dict.fromkeys(filter(None, copied)))


def _port_offset(parallel: Any) -> int:
    """Where one flag starts a front end for each rank."""
    if parallel.distributed_executor_backend == "external_launcher":
        return int(os.environ.get("LOCAL_RANK", 0))
    return int(parallel.data_parallel_rank) if is_supervised() else 0


def _add_middleware(stock: Callable[..., Any], args: Any, app: Any, *rest: Any, **more: Any) -> Any:
    app.add_middleware(endpoints.AppendMetrics)  # the innermost, so that the others cover it
    return stock(args, app, *rest, **more)
