"""`ep-plugin profiles list` and `show`: what profiles hold."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import asdict, astuple
from typer import Argument, Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import one_profile
from ep_plugin.cli.output import print_document, print_table
from ep_plugin.runtime.profiles.files import load_profile, profile_path, shipped_profiles
from ep_plugin.text import printable
from ep_plugin.tuning import Bucket, Launch, Profile
from ep_plugin.tuning.plans import show_bucket
from ep_plugin.tuning.profile import Choice, Entry, LaunchRange, Range, TileRange
from ep_plugin.tuning.settings import Tiles

_TITLES = ("wire", "family", "capacity", "tokens", "verdict", "reference us", "candidate us")


class ProfileSummary(msgspec.Struct):
    name: str
    path: str
    measured_by: str | None
    hardware: list[str]
    shared_gpu: bool
    models: list[str]
    entries: int
    accepted: int  # ranges
    rejected: int

    def __str__(self) -> str:
        credit = f"; measured by {self.measured_by}" if self.measured_by else ""
        ranges = f"{self.accepted} accepted, {self.rejected} rejected"
        lines = (
            f"{self.name}: {', '.join(self.models)} on {'; '.join(self.hardware)}",
            f"  entries: {self.entries}; ranges: {ranges}{credit}",
            f"  {self.path}",
        )
        return "\n".join(map(printable, lines))


def list_profiles(
    files: Annotated[
        list[str] | None, Argument(help="Profiles of your own.", show_default="the shipped ones")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """List the shipped profiles, or the given ones."""
    found = [_summarize(load_profile(name), name) for name in files or shipped_profiles()]
    if as_json:
        print_document({"profiles": found})
    else:
        print(*found, sep="\n")


def show(
    name: flags.ProfileName = None,
    profile: flags.Profile = None,
    plot: Annotated[Path | None, Option(help="Also draw its times into this image.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Check a profile, and print its provenance, verdicts and settings."""
    name = one_profile(name, profile)
    loaded = load_profile(name)
    if plot is not None:
        from ep_plugin.tools.tuner.plot import plot_profile

        plot_profile(loaded, plot)
    if as_json:
        print_document(loaded)
        return

    print(_summarize(loaded, name))
    if loaded.description:
        print("", *map(printable, loaded.description.split("\n")), sep="\n")
    print()
    for field, value in asdict(loaded.provenance).items():
        if value:
            text = ", ".join(map(str, value)) if isinstance(value, tuple) else value
            print(f"{field}: {printable(text)}")
    groups: dict[str, list[Entry]] = {}
    for entry in loaded.entries:
        key = entry.key
        layer = f"hidden {key.hidden}, top-{key.topk}, {key.experts_per_rank} experts on each rank"
        groups.setdefault(f"{entry.model} ({layer}) on {_hardware(entry)}", []).append(entry)
    for title, entries in groups.items():
        print(f"\n{printable(title)}")
        rows = [row for entry in entries for row in _rows(entry)]
        print_table((*_TITLES, "settings"), rows, right=_TITLES)
        for choice in dict.fromkeys(e.choice for one in entries for e in one.experts if e.choice):
            print_choice(choice)


def print_choice(choice: Choice) -> None:
    titles = ("tokens of all ranks", "plugin us", "engine us", "speed-up")
    rows = [
        (t.rows, f"{t.plugin_us:.1f}", f"{t.engine_us:.1f}", f"{t.engine_us / t.plugin_us:.2f}x")
        for t in choice.timings
    ]
    print()
    if rows:
        print_table(titles, rows, right=titles)
    print(printable(f"experts={choice.experts} ({choice.reason})"))


def show_tiles(tiles: Tiles) -> str:
    gate_up, down = (",".join(map(str, astuple(tile))) for tile in (tiles.gate_up, tiles.down))
    return f"gate_up={gate_up} down={down}"


def _summarize(profile: Profile, name: str) -> ProfileSummary:
    entries = profile.entries
    ranges: list[Range] = [r for entry in entries for r in entry.launches]
    ranges += [r for entry in entries for experts in entry.experts for r in experts.ranges]
    accepted = sum(r.accepted for r in ranges)
    return ProfileSummary(
        profile.name,
        str(profile_path(name)),
        profile.provenance.measured_by,
        list(dict.fromkeys(_hardware(entry) for entry in entries)),
        any(entry.key.ranks_per_gpu > 1 for entry in entries),
        list(dict.fromkeys(entry.model for entry in entries)),
        len(entries),
        accepted,
        len(ranges) - accepted,
    )


def _hardware(entry: Entry) -> str:
    key = entry.key
    if entry.tp > 1:
        return f"{key.gpu}, -tp {entry.tp}{' with EP' * entry.has_ep}"
    if key.ranks_per_gpu > 1:
        place = f"{key.ranks_per_gpu} sharing one GPU, so never for a GPU to each rank"
    else:
        place = f"{key.gpus_per_node} on each node"
    return f"{key.gpu}, {key.transport}, {key.ranks} rank(s), {place}"


def _rows(entry: Entry) -> Iterator[Sequence[object]]:
    ranges: list[tuple[LaunchRange | TileRange, str]] = []
    for span in entry.launches:
        bucket = Bucket(span.dispatch or Launch(), span.combine or Launch(), num_qp=span.num_qp)
        ranges.append((span, show_bucket(bucket) if span.has_settings else "the lookup's"))
    for experts in entry.experts:
        layer = f"for {experts.num_experts} {experts.format} experts of {experts.intermediate}"
        ranges += [
            (r, f"{show_tiles(r.tiles) if r.tiles else 'built-in tiles'} {layer}")
            for r in experts.ranges
        ]
    start = entry.key.wire, entry.key.family, entry.key.capacity
    if not ranges:
        yield *start, "-", "-", "-", "-", "none"
    for r, settings in ranges:
        times = ("-" if us is None else f"{us:.1f}" for us in (r.reference_us, r.candidate_us))
        verdict = "accepted" if r.accepted else "rejected"
        yield *start, f"{r.min_tokens}-{r.max_tokens}", verdict, *times, settings
