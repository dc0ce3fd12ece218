"""Every metric that is exported. docs/metrics.md explains them, and a test keeps the two equal."""

from typing import Literal, NamedTuple

RANK_LABELS = ("model_name", "engine", "ep_rank")  # every series has these
STAGE_LABEL = "pp_stage"  # and this one in a pipeline, whose ranks compare only within a stage


class Metric(NamedTuple):
    name: str
    type: Literal["counter", "gauge", "histogram", "summary"]
    labels: tuple[str, ...]
    help: str


METRICS: list[Metric] = []


def _metric(
    name: str, type: Literal["counter", "gauge", "histogram", "summary"], labels: str, help: str
) -> Metric:
    METRICS.append(Metric(f"ep_plugin_{name}", type, tuple(labels.split()), help))
    return METRICS[-1]


# fmt: off
PHASE_DURATION = _metric(
    "phase_duration_seconds", "histogram", "phase batch",
    "Time of one phase of one MoE layer, waiting for peers included.",
)
LAYER_DURATION = _metric(
    "layer_duration_seconds", "histogram", "batch",
    "Time of all phases of one MoE layer.",
)
PHASE_LATENCY = _metric(
    "phase_latency_seconds", "summary", "phase batch",
    "Time of one phase of one MoE layer, as quantiles of the last minute.",
)
PEER_WAIT = _metric(
    "peer_wait_seconds_total", "counter", "peer",
    "Time that this rank waited in dispatch and combine, by the peer that came last.",
)
TOKENS = _metric(
    "tokens_total", "counter", "",
    "Tokens that this rank brought to a MoE layer, once for each layer and without padding.",
)
EXPERT_TOKENS = _metric(
    "expert_tokens_total", "counter", "layer",
    "Tokens that this rank's experts computed, once for each expert and without padding.",
)
SENT_BYTES = _metric(
    "sent_bytes_total", "counter", "phase",
    "Bytes between this rank and others for its own tokens: out in dispatch, back in combine.",
)
INVALID_IDS = _metric(
    "invalid_ids_total", "counter", "",
    "Expert ids from this rank's router that name no expert and are not the padding id -1.",
)
NONFINITE = _metric(
    "nonfinite_outputs_total", "counter", "",
    "NaN and infinite values in the outputs of this rank's MoE layers.",
)
TIMEOUTS = _metric(
    "timeouts_total", "counter", "",
    "Times that this rank gave up waiting for a peer. It then exits.",
)
LAST_PROGRESS = _metric(
    "last_progress_timestamp_seconds", "gauge", "",
    "When this rank was last seen to get on with a MoE layer, or else when it began to serve.",
)
STALL = _metric(
    "stall_seconds", "gauge", "",
    "How long this rank has been inside a step without progress. Zero while it is idle.",
)
LATE = _metric(
    "late_seconds", "gauge", "peer place",
    "How long a rank has held the group up, and where. It is there only while that rank is late.",
)
LAST_EXPORT = _metric(
    "last_export_timestamp_seconds", "gauge", "",
    "When this rank last wrote its metrics, which a healthy one does each second.",
)
BUFFER_BYTES = _metric(
    "buffer_bytes", "gauge", "",
    "Device memory that this rank's transport keeps for dispatch and combine.",
)
ROUTES = _metric(
    "expert_routes_total", "counter", "route reason",
    "Calls of one MoE layer's experts, by the kernels that ran and the reason.",
)
INFO = _metric(
    "info", "gauge", "version ranks layers transport wire profile source",
    "Always 1. Its labels say how this rank was set up.",
)
PROFILE_STATUS = _metric(
    "profile_status", "gauge", "family capacity profile outcome source differing capacities",
    "Always 1. Its labels say what this rank made of the selected profile for one family.",
)
PER_LAYER_SECONDS = _metric(
    "per_layer_seconds_total", "counter", "layer phase",
    "Time of each MoE layer's phases. Only with the option per_layer.",
)
PER_LAYER_CALLS = _metric(
    "per_layer_calls_total", "counter", "layer",
    "Calls of each MoE layer. Only with the option per_layer.",
)
PER_EXPERT_TOKENS = _metric(
    "per_expert_tokens_total", "counter", "layer expert",
    "Tokens that each of this rank's experts computed. Only with the option per_expert.",
)
# fmt: on
