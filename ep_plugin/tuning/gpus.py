"""GPUs by name, as drivers report them and as people type them."""

import re

_BRANDS = {"amd", "instinct", "oam", "nvidia", "geforce", "tesla"}

_COMPUTE_UNITS = {
    "MI210": 104, "MI250": 104, "MI250X": 110, "MI300A": 228, "MI300X": 304, "MI308X": 80,
    "MI325X": 304, "MI350X": 256, "MI355X": 256,
    "A100": 108, "A100-SXM4-40GB": 108, "A100-SXM4-80GB": 108, "A100 80GB PCIe": 108,
    "H100": 132, "H100 80GB HBM3": 132, "H100 NVL": 132, "H100 PCIe": 114, "H800": 132, "H20": 78,
    "H200": 132, "H200 NVL": 132, "B200": 148, "L4": 58, "L40S": 142, "RTX 4090": 128,
    "RTX 5090": 170, "cpu": 0,
}  # fmt: skip


def canonical_gpu(name: str) -> str:
    """Without case, punctuation and brand: "AMD Instinct MI308X OAM" is "mi308x"."""
    return "".join(word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _BRANDS)


def known_compute_units(name: str) -> int | None:
    known = {canonical_gpu(gpu): count for gpu, count in _COMPUTE_UNITS.items()}
    return known.get(canonical_gpu(name))
