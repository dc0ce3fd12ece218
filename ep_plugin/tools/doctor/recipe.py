"""What a server's own command would get: whose each part is, and all that would stop it."""

import re
from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ep_plugin.errors import LoadError
from ep_plugin.tools.doctor.deployment import local_gpus, site_of, size_buffers, summarize
from ep_plugin.tools.doctor.findings import Check, DoctorRequest, Facts, Findings
from ep_plugin.tools.doctor.hosts import NAME_THE_GPU, ON_ITS_HOST, Layout, check_hosts, lay_out
from ep_plugin.tools.doctor.layer_report import (
    Kinds,
    describe_layers,
    left_to_the_load,
    summarize_layers,
)
from ep_plugin.tools.doctor.options import Given, check_flag, profile_of, sift, to_options
from ep_plugin.tools.preview import USUAL_GPUS_PER_NODE, preview_parts, resolve_step
from ep_plugin.transports.facts import Site

if TYPE_CHECKING:
    from ep_plugin.engines.vllm.dry_run.model import DryModel

_READ_AT_START = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")
_ABOUT_THE_PLATFORM = re.compile(r"platform|\bCUDA\b|\bROCm\b|\bCPU\b")


def check_command(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    """Its findings have several names, and it goes on past each fault that leaves it something."""
    from ep_plugin.engines.vllm.dry_run import arguments

    command = request.command
    assert command is not None
    parsed = arguments.parse(command.arguments)
    if args := parsed.args:  # a --config file may hold more
        command.secrets |= {s for s in (*(args.api_key or ()), args.hf_token) if isinstance(s, str)}
    for problem in parsed.problems:
        fix = "See `vllm serve --help=all`. What follows leaves this out."
        yield check.failed(f"vLLM rejects it: {problem}", fix)
    if unread := [name for name in _READ_AT_START if name in command.variables]:
        text = f"{' and '.join(unread)} in the command cannot take effect in these checks"
        yield check.warning(text, "Put that before `ep-plugin` too.")
    if args is None:
        return
    if not parsed.problems:
        yield check.ok("vLLM accepts its arguments")

    given: Given = {}
    yield from check_flag(replace(check, name="options"), parsed.additional_configs, facts, given)
    yield from _check_model(replace(check, name="model"), request, facts, args, given)


def _check_model(
    check: Check, request: DoctorRequest, facts: Facts, args: Namespace, given: Given
) -> Findings:
    from ep_plugin.engines.vllm.dry_run import arguments
    from ep_plugin.engines.vllm.dry_run.model import DryModel

    other, options = request.other_gpu, to_options(given)
    try:
        config = arguments.make_config(args, options, other)
    except LoadError as error:
        yield check.refused(error.args[0])
        return
    except OSError as error:
        text = f"the configuration of {args.model} cannot be read: {arguments.explain(error)}"
        yield check.failed(text, "Check the model's path, or its name and token on Hugging Face.")
        return
    except Exception as error:
        yield from _refused_by_vllm(check, request, facts, arguments.explain(error))
        return

    on_cpu = config.device_config.device_type == "cpu" and not other
    gpus = [other] if other else local_gpus(Facts() if on_cpu else facts)
    per_host = len(facts.gpus) or USUAL_GPUS_PER_NODE
    layout = lay_out(config.parallel_config, request.hosts, per_host, on_cpu)
    facts.device = gpus[0].name
    yield check.ok(f"{args.model}, with {_show_ranks(config.parallel_config, layout)}")
    yield from check_hosts(replace(check, name="hosts"), request, facts, layout, options)

    site = Site(gpus, layout.stage) if other else site_of(gpus, layout.stage, facts)
    model, plan = DryModel(config, site, other), replace(check, name="plan")
    model.check_engine()
    try:
        if config.model_config.is_moe:
            model.build(options)
    except Exception as error:
        yield from map(plan.refused, model.refusals)
        if isinstance(error, LoadError):
            raise
        if isinstance(error, ValueError):  # how vLLM refuses; others may be due to the dry run
            yield from _refused_by_vllm(plan, request, facts, arguments.explain(error))
            return
        kept = model.why_kept(options)
        known = f"all layers stay vLLM's ({kept})" if kept else "its layers are not known"
        fix = ON_ITS_HOST if other else "If that names a flag, correct it."
        text = f"{known}; vLLM cannot build the model here: {arguments.explain(error)}"
        yield plan.warning(text, f"{fix} The start-up line has the answer.")
        return
    yield from _check_layers(plan, request, facts, model, site, given, args)


def _refused_by_vllm(check: Check, request: DoctorRequest, facts: Facts, why: str) -> Findings:
    if not facts.gpus and _ABOUT_THE_PLATFORM.search(why):
        text = f"vLLM refuses this on the CPU, so the layers are not known: {why}"
        yield (
            check.warning(text, ON_ITS_HOST)
            if request.other_gpu
            else check.failed(text, NAME_THE_GPU)
        )
    else:
        fix = "Correct that, which stops the server without the plugin too, and run this again."
        yield check.failed(f"vLLM refuses this, so the layers are not known: {why}", fix)


def _check_layers(
    check: Check, request: DoctorRequest, facts: Facts, model: "DryModel", site: Site, given: Given,
    args: Namespace,
) -> Findings:  # fmt: skip
    def attempt(some: Given) -> Kinds:
        options, kinds = to_options(some), []
        for parts, indices in model.decide(options).items():
            found = preview_parts(parts, options, site, profile_of(options))
            resolve_step(found, 1, options, site.gpus[0])
            kinds.append((found, indices))
        return kinds

    kinds, _, refusals = sift(given, attempt)
    yield from map(check.refused, model.refusals + refusals)
    if kinds == [] and not model.refusals:
        text = "no layer goes through vLLM's fused MoE, so it serves as without the flag"
        yield check.warning(text, "Leave the ep_plugin flag out.")
    if not kinds:
        return
    facts.layers = [summarize_layers(found, indices) for found, indices in kinds]
    yield from describe_layers(check, facts, kinds)
    first, _ = max(kinds, key=lambda kind: kind[0].parts.dispatches)
    facts.plan = summarize(first)
    fix = "Lower --max-num-batched-tokens, which sets the capacity."
    buffers = replace(check, name="buffers", fix=fix)
    name = request.command.redact(args.model) if request.command else args.model
    yield from size_buffers(buffers, name, first, site.topology.size, facts)
    yield replace(check, name="at load").ok(left_to_the_load(args, kinds, site, request.other_gpu))


def _show_ranks(parallel: Any, layout: Layout) -> str:
    sizes = (
        parallel.data_parallel_size,
        parallel.pipeline_parallel_size,
        parallel.tensor_parallel_size,
    )
    how = "DP {} x PP {} x TP {}".format(*sizes) + ", with EP" * parallel.enable_expert_parallel
    return f"{layout.ranks} rank(s) on {layout.hosts} host(s): {how}"
