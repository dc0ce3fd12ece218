"""Small profiles, built from their parts."""

from ep_plugin.runtime.profiles.files import encode_profile, load_profile
from ep_plugin.tools.preview import preview, topology_of
from ep_plugin.tools.workloads.models import PRESETS
from ep_plugin.transports.facts import Site
from ep_plugin.tuning import Key, Launch
from ep_plugin.tuning.gpus import Gpu
from ep_plugin.tuning.profile import Entry, ExpertEntry, LaunchRange, Profile, Provenance, TileRange
from ep_plugin.tuning.settings import Tile, Tiles

SHIPPED = "mi308x-thor2-ep16"
MI308X = Gpu("AMD Instinct MI308X", "gfx942", 80)
KEY = Key("AMD Instinct MI300X", "peer", 8, 8, 7168, 8, 32, "bf16", "ll", 512)
TILES = Tiles(Tile(32, 32, 128, 4, 2), Tile(32, 64, 128, 4, 2, 1))


def launches(low, high, blocks=None, warps=4, **fields):
    """Accepted, with that geometry in both phases; or rejected, without `blocks`."""
    if blocks:
        fields = dict.fromkeys(("dispatch", "combine"), Launch(blocks, warps)) | fields
    return LaunchRange(min_tokens=low, max_tokens=high, **{"accepted": bool(blocks)} | fields)


def tiled(num_experts, intermediate, format, *ranges):
    """Each range is its two ends, and its tiles or None."""
    spans = [TileRange(min_tokens=a, max_tokens=b, accepted=bool(t), tiles=t) for a, b, t in ranges]
    return ExpertEntry(
        num_experts=num_experts, intermediate=intermediate, format=format, ranges=tuple(spans)
    )


def entry(key, *parts, model="r1"):
    return Entry(
        model=model,
        key=key,
        launches=tuple(part for part in parts if isinstance(part, LaunchRange)),
        experts=tuple(part for part in parts if isinstance(part, ExpertEntry)),
    )


def profile(*entries, **provenance):
    return Profile(
        format_version=1, name="mine", provenance=Provenance(**provenance), entries=entries
    )


def write(path, *entries, **provenance):
    path.write_bytes(encode_profile(profile(*entries, **provenance)))
    return str(path)


def planned(options, capacity, model="r1", gpu=MI308X, ranks=16, per_host=8, gpus_per_host=8):
    """The plan of a load, by default on the hardware of the shipped profile."""
    site = Site([gpu], topology_of(gpu, ranks, per_host, gpus_per_host))
    selected = options.profile and load_profile(options.profile)
    return preview(PRESETS[model], capacity, options, site, selected)[1]
