"""Whether this host has what MORI needs."""

from pathlib import Path

from ep_plugin.transports.mori import library
from ep_plugin.tuning.limits import MORI_WAVE

RDMA_DEVICES = Path("/dev/infiniband")


def why_no_mori(allow_untested: bool) -> str | None:
    """What this host lacks, or None. It loads MORI's native code, and talks to no other rank."""
    if not any(RDMA_DEVICES.glob("uverbs*")):
        return f"there is no RDMA device in {RDMA_DEVICES} (a container must be given that folder)"
    try:
        version = library.version()
        if version is None:
            return f"amd-mori is not installed ({library.INSTALL})"
        if version != library.CHECKED_VERSION and not allow_untested:
            return (
                f"MORI is version {version}, and only {library.CHECKED_VERSION} was checked "
                f'({library.INSTALL}, or set "allow_untested": true)'
            )
        wave = library.load().wave
    except (ImportError, AttributeError, OSError, RuntimeError, ValueError) as error:
        return f"MORI does not load: {error} (it needs ROCm's libraries; {library.INSTALL})"
    if wave != MORI_WAVE:
        return f"MORI takes a wave to be {wave} wide (unset MORI_WAVE_SIZE and MORI_GPU_ARCHS)"
    return None
