"""Says whose each part of a model's MoE layers is, and what is left for the load to find out."""

from argparse import Namespace
from itertools import groupby

from msgspec.structs import asdict

from ep_plugin.tools.doctor.deployment import summarize
from ep_plugin.tools.doctor.findings import Check, Facts, Findings, LayerSummary
from ep_plugin.tools.preview import Preview
from ep_plugin.transports.facts import Site
from ep_plugin.tuning.gpus import Gpu

Kinds = list[tuple[Preview, list[int]]]  # each with the indices of its layers


def summarize_layers(found: Preview, indices: list[int]) -> LayerSummary:
    parts, theirs = found.parts, found.parts.engine_transport
    return LayerSummary(
        **asdict(summarize(found)),
        indices=indices,
        transport_owner="plugin" if parts.dispatches else theirs and "engine",
        transport_reason=theirs[1] if theirs else found.plan.reason,
        experts_reason=parts.kernels.reason,
    )


def describe_layers(check: Check, facts: Facts, kinds: Kinds) -> Findings:
    """Each statement is made once, for all layers of which it is true."""
    statements: dict[tuple[str, str | None], list[int]] = {}
    for found, indices in kinds:
        misses = [str(use) for use in found.uses if use.outcome == "miss"]
        retune = [(miss, "Tune for this set-up, or leave the profile out.") for miss in misses]
        for statement in (_transport(found, facts), (_experts(found), None), *retune):
            statements.setdefault(statement, []).extend(indices)
    device = "the CPU" if facts.device == "cpu" else facts.device
    for (text, fix), indices in statements.items():
        line = f"layer{'s' * (len(indices) > 1)} {_ranges(indices)} on {device}: {text}"
        yield check.warning(line, fix) if fix else check.ok(line)


def _transport(found: Preview, facts: Facts) -> tuple[str, str | None]:
    """With a fix, if it could be a faster one."""
    planned = found.plan
    if theirs := found.parts.engine_transport:
        return "dispatch and combine stay vLLM's: {} ({})".format(*theirs), None
    if not found.parts.dispatches:
        return "nothing is dispatched, since every rank has all tokens", None
    text = f"dispatch and combine are the plugin's: {planned.transport} ({planned.reason})"
    obstacle = planned.transport == "collective" and facts.no_mori
    fix = f"For mori, which is faster, remove the obstacle: {obstacle}." if obstacle else None
    return f"{text}, in {planned.wire}", fix


def _experts(found: Preview) -> str:
    parts = found.parts
    if parts.kernels.measured:
        return f"the faster of the plugin's experts and vLLM's run ({parts.kernels.reason})"
    if parts.kernels.owner == "plugin":
        return f"the experts are the plugin's ({parts.weights.format})"
    whole = ", and the whole layer is on vLLM's own path" if parts.is_kept else ""
    return f"the experts stay vLLM's ({parts.kernels.reason}){whole}"


def left_to_the_load(args: Namespace, kinds: Kinds, site: Site, other_gpu: Gpu | None) -> str:
    parts = [found.parts for found, _ in kinds]
    engines = [each for each in parts if each.kernels.owner == "engine"]
    wrapped = any(each.dispatches for each in engines)
    batch_is_assumed = other_gpu and not args.max_num_batched_tokens
    unknown = {
        "which hosts and GPUs the other ranks have": site.topology.size > 1,
        "whether the ranks can reach each other": any(each.dispatches for each in parts),
        "whose experts are faster": any(each.kernels.measured for each in parts),
        "which of its expert kernels vLLM picks": engines,
        "whether those fit behind the plugin's transport, and on which wire": wrapped,
        "the parts of a draft model": args.speculative_config or args.spec_method,
        "vLLM's default for --max-num-batched-tokens": batch_is_assumed,
        "whether the weights load and fit": True,
        "the self-check's result": not all(each.is_kept for each in parts),
    }
    return "only the load can tell " + "; ".join(what for what in unknown if unknown[what])


def _ranges(indices: list[int]) -> str:
    runs = groupby(enumerate(sorted(set(indices))), lambda pair: pair[1] - pair[0])
    spans = [[index for _, index in run] for _, run in runs]
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else f"{span[0]}" for span in spans)
