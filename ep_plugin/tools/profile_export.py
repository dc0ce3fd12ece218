"""The vLLM settings under which a profile matches."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from msgspec.structs import replace

from ep_plugin.errors import InputError
from ep_plugin.formats import is_gguf
from ep_plugin.options import KEY, WIRES, Options, WireOption
from ep_plugin.runtime.profiles.files import profile_path, shipped_profiles
from ep_plugin.text import printable
from ep_plugin.tools.workloads.models import find_model
from ep_plugin.transports.registry import find_transport
from ep_plugin.tuning import Key, Profile, make_tiers
from ep_plugin.tuning.gpus import canonical_gpu
from ep_plugin.tuning.matching import canonical, match
from ep_plugin.tuning.profile import Entry


class MatchingLoad(NamedTuple):
    """One entry's family alone, or `family: auto` with an entry for each."""

    entry: Entry
    ll_max_tokens: int | None = None
    by_default: bool = False  # whether it matches with neither `family` nor `ll_max_tokens`

    def traits(self) -> dict[str, object]:
        """By the flag that chooses it."""
        key = self.entry.key
        return {
            "--model": self.entry.model,
            "--gpu": canonical_gpu(key.gpu),
            "--transport": key.transport,
            "--ranks": key.ranks,
            "--tp": self.entry.tp,
            "--gpus-per-node": key.gpus_per_node,
            "--ranks-per-gpu": key.ranks_per_gpu,
            "--wire": key.wire,
            "--capacity": key.capacity,
            "--family": "auto" if self.ll_max_tokens else key.family,
            "--ll-max-tokens": self.ll_max_tokens,
        }


def _for_model(profile: Profile, name: str | None) -> list[Entry]:
    if named := [entry for entry in profile.entries if name in (None, entry.model)]:
        return named
    model = find_model(str(name))
    alike = [
        entry
        for entry in profile.entries
        if (entry.key.hidden, entry.key.topk) == (model.hidden, model.topk)
        and entry.key.experts_per_rank == -(-model.num_experts // _shares(entry))
    ]
    if not alike:
        offered = _list(entry.model for entry in profile.entries)
        raise InputError(f"profile {profile.name} has no entry for --model {name}. Use {offered}.")
    return alike


def _shares(entry: Entry) -> int:
    return entry.key.ranks * entry.tp if entry.has_ep else 1


def _loads(entries: list[Entry]) -> Iterator[MatchingLoad]:
    def set_up(key: Key) -> Key:
        return replace(canonical(key), family="ll", capacity=1)

    ll_capacities: dict[Key, list[int]] = {}
    for key in (entry.key for entry in entries if entry.key.family == "ll"):
        ll_capacities.setdefault(set_up(key), []).append(key.capacity)
    for entry in entries:
        yield MatchingLoad(entry)
        if entry.key.family == "ht":
            below = ll_capacities.get(set_up(entry.key), [])
            yield from (MatchingLoad(entry, ll) for ll in below if ll < entry.key.capacity)


def choose_load(profile: Profile, model: str | None, wanted: dict[str, object]) -> MatchingLoad:
    """`wanted` has a value or None for each flag of MatchingLoad.traits() but --model."""
    name, loads = profile.name, list(_loads(_for_model(profile, model)))
    given: list[str] = []
    for flag, value in wanted.items():
        if value is None:
            continue
        kept = [load for load in loads if load.traits()[flag] == value]
        if not kept and (flag, value) == ("--family", "auto"):  # it is ll alone at a small capacity
            kept = [load for load in loads if load.entry.key.family == "ll"]
        if not kept:
            offered = _list(load.traits()[flag] for load in loads)
            fix = f"Use {offered}" if offered else "Leave it out"
            beside = f" with {' '.join(given)}" if given else ""
            raise InputError(f"profile {name} has no entry for {flag} {value}{beside}. {fix}.")
        loads = kept
        given.append(f"{flag} {value}")

    # Entries that were tuned together are served together.
    paired = {
        key
        for entry, ll, _ in loads
        if ll
        for key in (entry.key, replace(entry.key, family="ll", capacity=ll))
    }
    best = [load for load in loads if load.ll_max_tokens or load.entry.key not in paired]
    keys = {replace(canonical(load.entry.key), family="ll") for load in best}
    left_open = wanted["--family"] in (None, "auto") and wanted["--ll-max-tokens"] is None
    if len(keys) == 1 and left_open:
        key = best[0].entry.key
        tiers = make_tiers(Options(), key, profile, find_transport(key.transport).buffers_per_tier)
        if all(match(tier.key, profile).entry for tier in tiers):
            return MatchingLoad(best[0].entry, by_default=True)
    if len(best) == 1:
        return best[0]
    traits = [load.traits() for load in loads]
    values = {flag: [t[flag] for t in traits if t[flag]] for flag in traits[0]}
    choices = [f"{flag} ({_list(some)})" for flag, some in values.items() if len(set(some)) > 1]
    raise InputError(
        f"profile {name} fits several set-ups. Choose one with "
        f"{', '.join(choices) or '--model and the folder of yours'}."
    )


def _list(values: Iterable[object]) -> str:
    return printable(", ".join(str(value) for value in dict.fromkeys(values) if value is not None))


def vllm_config(load: MatchingLoad, name: str, experts: str, required: bool) -> dict[str, object]:
    key = load.entry.key
    place = name if name in shipped_profiles() else str(profile_path(name))
    options: dict[str, object] = {"profile": place, "transport": key.transport}
    config: dict[str, object] = {"max-num-batched-tokens": key.capacity}
    if key.wire not in get_args(WireOption):  # the activations' type selects it
        config["dtype"] = WIRES[key.wire]
    elif key.ranks > 1:
        options["wire"] = key.wire
    if key.ranks > 1:
        config["data-parallel-size"] = key.ranks
    if load.entry.tp > 1:
        config["tensor-parallel-size"] = load.entry.tp
    if load.entry.has_ep:
        config["enable-expert-parallel"] = True
    if (on_a_host := key.gpus_per_node * key.ranks_per_gpu) < key.ranks:
        config["data-parallel-size-local"] = on_a_host
    if load.ll_max_tokens:
        options["ll_max_tokens"] = load.ll_max_tokens
    elif not load.by_default:
        options["family"] = key.family
    if experts != "auto":
        options["experts"] = experts
    if required:
        options["require_profile"] = True
    return config | {"additional-config": {KEY: options}}


def export_notes(entry: Entry, options: Options) -> Iterator[str]:
    key = entry.key
    yield f"For {entry.model} on {key.gpu}."
    for choice in dict.fromkeys(experts.choice for experts in entry.experts if experts.choice):
        yield f"`tune` chose the {choice.experts}'s experts ({choice.reason})."
    formats = [e.format for e in entry.experts if any(r.tiles for r in e.ranges)]
    if not all(map(is_gguf, formats)) and options.experts != "plugin":
        when = "as" if options.experts == "engine" else "if the load decides that"
        yield f"Its tiles go unused {when} vLLM's experts run. --experts plugin uses them."
    if key.gpu == "cpu":
        yield "vLLM's CPU build sets the capacity itself: to --max-model-len, and 2048 at least."
    if key.ranks_per_gpu > 1:
        yield f"It was tuned with {key.ranks_per_gpu} ranks sharing one GPU, and matches only that."
    if key.gpus_per_node * key.ranks_per_gpu < key.ranks:
        yield (
            "Add --data-parallel-address on every host, and --headless with "
            "--data-parallel-start-rank on all but the first."
        )
