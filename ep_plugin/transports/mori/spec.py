"""What the mori transport declares, and whether this host has what MORI needs."""

from pathlib import Path

from ep_plugin.options import Options
from ep_plugin.transports.facts import Site
from ep_plugin.transports.mori import library, limits
from ep_plugin.transports.spec import LaunchRules, TransportSpec
from ep_plugin.tuning.settings import UNSET
from ep_plugin.wording import Wording

RDMA_DEVICES = Path("/dev/infiniband")


def why_no_mori(allow_untested: bool, wording: Wording) -> str | None:
    """What this host lacks, or None. It loads MORI's native code, and talks to no other rank."""
    if not any(RDMA_DEVICES.glob("uverbs*")):
        return f"there is no RDMA device in {RDMA_DEVICES} (a container must be given that folder)"
    install = f"{wording.install} MORI {library.CHECKED_VERSION}, or see docs/mori.md"
    try:
        version = library.version()
        if version is None:
            return f"amd-mori is not installed ({install})"
        if version != library.CHECKED_VERSION and not allow_untested:
            return (
                f"MORI is version {version}, and only {library.CHECKED_VERSION} was checked "
                f'({install}, or set "allow_untested": true)'
            )
        wave = library.MoriApi().wave
    except (ImportError, AttributeError, OSError, RuntimeError, ValueError) as error:
        return f"MORI does not load: {error} (it needs ROCm's libraries; {install})"
    if wave != limits.WAVE:
        return f"MORI takes a wave to be {wave} wide (unset MORI_WAVE_SIZE and MORI_GPU_ARCHS)"
    return None


def _probe(options: Options, site: Site) -> str | None:
    """It leaves MORI's native code unloaded where that could not be used anyway."""
    if site.topology.num_hosts == 1 or limits.why_not_on(site):
        return None
    return why_no_mori(options.allow_untested, site.wording)


MORI = TransportSpec(
    "mori",
    "ep_plugin.transports.mori.connect:connect_mori",
    limits.why_not,
    probe=_probe,
    needs="MORI and an RDMA device",
    launches=LaunchRules(
        UNSET,
        limits.MAX_WARPS,
        lambda shape, key, units, phase, warps: limits.resident_blocks(units, warps),
        limits.why_not_launch,
        library="MORI",
        variables=tuple(library.VARIABLES.values()),
    ),
    has_rdma=True,
    buffers_per_tier=True,
)
