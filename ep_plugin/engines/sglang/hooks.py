"""What each of a server's processes gets when the plugin is on. Only a rank imports its layers."""

import os
from collections.abc import Callable
from functools import partial
from logging import getLogger
from typing import Any

from sglang.srt.arg_groups.cuda_graph_hook import apply_cuda_graph_compatibility
from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.runtime_context import get_platform, get_server_args

from ep_plugin.engines.sglang import patches
from ep_plugin.engines.sglang.division import OUR_BACKEND, Division, divide
from ep_plugin.engines.sglang.patches import INTERFACE, SEAM
from ep_plugin.errors import LoadError
from ep_plugin.metrics import directory, endpoints
from ep_plugin.options import Metrics, Options

logger = getLogger(__name__)


def install(options: Options) -> None:
    patches.CHECK_ARGUMENTS.wrap(partial(_launch, options))
    patches.SCHEDULER_INIT.wrap_if_loaded(partial(_start_rank, options))
    if options.metrics_settings.enabled:
        patches.METRICS_APP.wrap(_append_metrics)


def _divide(server_args: Any, options: Options) -> Division:
    args, platform = resolved_view(server_args), get_platform()
    sm = platform.device_sm if args.device == "cuda" and not platform.is_hip else 0
    return divide(args, model_config_of(server_args), options, platform.is_hip, sm)


def _launch(options: Options, stock: Callable[[Any], None], server_args: Any) -> None:
    stock(server_args)
    with SEAM.known(options, INTERFACE):
        args = resolved_view(server_args)
        if args.device not in ("cuda", "cpu"):
            raise LoadError(f"--device {args.device} is not supported. Unset EP_PLUGIN.")
        if args.use_ray:
            raise LoadError(
                "SGLang loads no plugin in the ranks that --use-ray starts. Remove that flag, or "
                "unset EP_PLUGIN."
            )
        if _divide(server_args, options).dispatches:
            # Under an all-to-all, a rank brings only its own tokens to the layer. A fused shared
            # expert would be on every rank, and a transport sends a token to one.
            changes = {"moe_a2a_backend": OUR_BACKEND, "disable_shared_experts_fusion": True}
            declare_resolution(server_args, "ep_plugin", **changes)
            apply_cuda_graph_compatibility(server_args)  # which last saw no all-to-all
        patches.CHILD_FAILED.wrap(_exit_with_failure)
        patches.FOLLOW.wrap(_follow)
        _export_metrics(options.metrics_settings, args.enable_metrics)
    SEAM.warn_if_untested()


def _start_rank(options: Options, stock: Callable[..., None], *args: Any, **more: Any) -> None:
    with SEAM.known(options, INTERFACE):
        from ep_plugin.engines.sglang.worker import Worker

        Worker(options, _divide(get_server_args(), options)).install()
    stock(*args, **more)


def _export_metrics(metrics: Metrics, has_endpoint: bool) -> None:
    if not metrics.enabled:
        return
    directory.create()
    if metrics.address is not None:
        endpoints.listen(*metrics.address)
    elif not has_endpoint:
        logger.warning(
            "ep-plugin: nothing serves the metrics, as SGLang has no /metrics without "
            '--enable-metrics. Add that flag, or set "metrics": {"port": 9400}.'
        )


def _append_metrics(stock: Callable[..., Any], *args: Any, **more: Any) -> Any:
    """SGLang mounts this application at /metrics, so each request that reaches it is a scrape."""
    app = endpoints.AppendMetrics(stock(*args, **more))
    return lambda scope, receive, send: app({**scope, "path": "/metrics"}, receive, send)


def _exit_with_failure(stock: Callable[..., None], *args: Any, **more: Any) -> None:
    try:
        stock(*args, **more)
    finally:
        os._exit(1)


def _follow(stock: Callable[..., None], result: Any, ranks: list[Any], *rest: Any) -> None:
    stock(result, ranks, *rest)
    if any(process.exitcode for process in ranks):
        raise SystemExit("ep-plugin: this node has lost a rank, and exits with status 1.")
