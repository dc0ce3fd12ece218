"""`ep-plugin profiles export`: the vLLM settings under which a profile matches."""

import json
import shlex
import sys
from typing import Annotated, Literal

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import one_profile
from ep_plugin.cli.output import print_document
from ep_plugin.options import ExpertsOption, FamilyOption, Options
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.text import printable
from ep_plugin.tools.profile_export import choose_load, export_notes, vllm_config
from ep_plugin.tuning.gpus import canonical_gpu

Text = Annotated[str | None, Option(help="Chooses among entries.")]
Count = Annotated[int | None, Option(min=1, help="Chooses among entries.")]


def export(
    name: flags.ProfileName = None,
    profile: flags.Profile = None,
    model: Annotated[
        str | None, Option(help="As the profile names it, or a preset or folder of that shape.")
    ] = None,
    gpu: Text = None,
    transport: Text = None,
    ranks: Count = None,
    tp: Count = None,
    gpus_per_node: Count = None,
    ranks_per_gpu: Count = None,
    wire: Text = None,
    capacity: Count = None,
    family: Annotated[
        FamilyOption | None,
        Option(help="Chooses among entries.", show_default="auto, where both are there"),
    ] = None,
    ll_max_tokens: Count = None,
    experts: Annotated[
        ExpertsOption | None, Option(help="As when serving.", show_default="as `tune` chose")
    ] = None,
    require_profile: flags.RequireProfile = False,
    style: Annotated[
        Literal["flags", "yaml"], Option("--format", help="yaml is for `vllm serve --config`.")
    ] = "flags",
    as_json: flags.Json = False,
) -> None:
    """Print the vLLM flags or YAML under which a profile matches."""
    name = one_profile(name, profile)
    loaded = load_profile(name)
    wanted: dict[str, object] = {
        "--gpu": gpu and canonical_gpu(gpu),
        "--transport": None if transport == "auto" else transport,
        "--ranks": ranks,
        "--tp": tp,
        "--gpus-per-node": gpus_per_node,
        "--ranks-per-gpu": ranks_per_gpu,
        "--wire": None if wire == "auto" else wire,
        "--capacity": capacity,
        "--family": family,
        "--ll-max-tokens": ll_max_tokens,
    }
    load = choose_load(loaded, model, wanted)
    experts = experts or loaded.provenance.experts or load.entry.chosen_experts or "auto"
    config = vllm_config(load, name, experts, require_profile)

    arguments, lines = [], []
    for setting, value in config.items():
        text = json.dumps(value, ensure_ascii=False) if not isinstance(value, str) else value
        arguments += [f"--{setting}"] if value is True else [f"--{setting}", text]
        lines.append(f"{setting}: {text}")  # JSON is YAML
    if as_json:
        print_document({"arguments": arguments, "config": config})
    else:
        print("\n".join(lines) if style == "yaml" else shlex.join(arguments))
    for note in export_notes(load.entry, Options(experts=experts)):
        print(printable(note), file=sys.stderr)
