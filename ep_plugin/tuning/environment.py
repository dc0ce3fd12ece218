"""The NIC, ROCm and MORI of this host, and how they differ from a profile's. Starts no driver."""

import os
import re
from pathlib import Path

from ep_plugin.text import printable
from ep_plugin.tuning.profile import Provenance
from ep_plugin.version import version_of

RDMA_DEVICES = Path("/sys/class/infiniband")

_NICS = {
    "14e4:1750": "Broadcom Thor",
    "14e4:1760": "Broadcom Thor2",
    "15b3:101b": "Mellanox ConnectX-6",
    "15b3:1021": "Mellanox ConnectX-7",
    "15b3:1023": "Mellanox ConnectX-8",
    "1dd8:1002": "AMD Pollara",
}


def nic() -> str | None:
    """Each kind of RDMA NIC, by name or else by PCI id."""
    kinds = set()
    for device in RDMA_DEVICES.glob("*/device"):
        vendor, model = _read(device / "vendor"), _read(device / "device")
        if vendor and model:
            pci = f"{vendor}:{model}".replace("0x", "")
            kinds.add(_NICS.get(pci, f"PCI {pci}"))
    return ", ".join(sorted(kinds)) or None


def rocm_version() -> str | None:
    root = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    version = version_of("rocm-sdk-core") or _read(root / ".info" / "version")
    return version and version.partition("-")[0]


def mori_version() -> str | None:
    return version_of("amd-mori", "amd-mori-nightly")


def differences(provenance: Provenance) -> list[str]:
    """What the provenance does not record cannot differ, and a commit is not compared with a
    release."""
    release = provenance.mori if re.match(r"\d+\.\d", provenance.mori or "") else None
    return [
        printable(f"{what} {then} (here: {now or 'none found'})")
        for what, then, now, same in (
            ("NIC", provenance.nic, nic(), _has_nics),
            ("ROCm", provenance.rocm, rocm_version(), _is_version),
            ("MORI", release, mori_version(), str.__eq__),
        )
        if then and not (now and same(then, now))
    ]


def _has_nics(then: str, now: str) -> bool:
    """A host may have others beside them, for its front-end network."""
    return set(then.split(", ")) <= set(now.split(", "))


def _is_version(then: str, now: str) -> bool:
    """7.14 stands for any 7.14.x."""
    return re.match(rf"{re.escape(then)}(\.|$)", now) is not None


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip() or None
    except OSError:
        return None
