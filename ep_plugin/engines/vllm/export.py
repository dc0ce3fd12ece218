"""Takes the metrics of a host's workers to its scrapes, from the front end."""

import os
import sys
from functools import wraps
from typing import Any

from ep_plugin.engines.vllm import seam
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.stacks import caller
from ep_plugin.metrics import directory, endpoints
from ep_plugin.options import Metrics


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
    _join_api_server()


def _port_offset(parallel: Any) -> int:
    """Where one flag starts a front end for each rank."""
    if parallel.distributed_executor_backend == "external_launcher":
        return int(os.environ.get("LOCAL_RANK", 0))
    return int(parallel.data_parallel_rank) if caller(seam.SUPERVISED_FRAME) else 0


def _join_api_server() -> None:
    """vLLM's own hooks, endpoint plugins and --middleware, would each need a second flag."""
    module, name = seam.MIDDLEWARE_STEP.split(":")
    stock = getattr(sys.modules.get(module), name, None)
    if stock is None or hasattr(stock, "appends_metrics"):  # no API server, or done already
        return

    @wraps(stock)
    def add_middleware(args: Any, app: Any, *rest: Any, **more: Any) -> Any:
        app.add_middleware(endpoints.AppendMetrics)  # the innermost, so that the others cover it
        return stock(args, app, *rest, **more)

    add_middleware.appends_metrics = True  # type: ignore[attr-defined]
    setattr(sys.modules[module], name, add_middleware)
