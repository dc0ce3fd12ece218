"""What a GPU is, whatever its driver calls it and however people type it."""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ep_plugin.errors import LoadError

HOPPER_VARIABLE = "EP_PLUGIN_HOPPER"

_BRANDS = {"amd", "instinct", "oam", "nvidia", "geforce", "tesla"}
# What drivers call any card that they have no name for.
_NAMELESS = {"", "radeongraphics", "radeontmgraphics", "graphicsdevice"}


def sm_of(arch: str) -> int:
    """NVIDIA's compute capability, such as 90. Zero for other devices."""
    return int(arch[3:]) if arch.startswith("sm_") else 0


def hopper_is_on() -> bool:
    """Whether the environment leaves the Hopper kernels on."""
    value = os.environ.get(HOPPER_VARIABLE) or "1"
    if value not in ("0", "1"):
        raise LoadError(f"{HOPPER_VARIABLE}={value!r} is not valid. Set it to 0 or 1, or unset it.")
    return value == "1"


class Card(NamedTuple):
    name: str
    arch: str
    compute_units: int
    pci_ids: tuple[int, ...] = ()


# The ids, with those of the VF and HF variants, are from libdrm's amdgpu.ids and vLLM's rocm.py.
INSTINCT = (
    Card("MI300A", "gfx942", 228, (0x74A0,)),
    Card("MI300X", "gfx942", 304, (0x74A1, 0x74A9, 0x74B5, 0x74BD)),
    Card("MI308X", "gfx942", 80, (0x74A2, 0x74A8, 0x74B6)),
    Card("MI325X", "gfx942", 304, (0x74A5, 0x74B9)),
    Card("MI350X", "gfx950", 256, (0x75A0, 0x75B0)),
    Card("MI355X", "gfx950", 256, (0x75A3, 0x75B3)),
)
_OTHERS = {
    "gfx90a": {"MI210": 104, "MI250": 104, "MI250X": 110},
    "sm_80": {"A100": 108, "A100-SXM4-40GB": 108, "A100-SXM4-80GB": 108, "A100 80GB PCIe": 108},
    "sm_89": {"L4": 58, "L40S": 142, "RTX 4090": 128},
    "sm_90": {
        "H100": 132, "H100 80GB HBM3": 132, "H100 NVL": 132, "H100 PCIe": 114, "H800": 132,
        "H20": 78, "H200": 132, "H200 NVL": 132,
    },
    "sm_100": {"B200": 148},
    "sm_120": {"RTX 5090": 170},
    "cpu": {"cpu": 0},
}  # fmt: skip


@dataclass(frozen=True)
class Gpu:
    name: str  # the driver's, which on ROCm may be empty or the same for every card
    arch: str  # "cpu", "sm_90", "gfx942", ...
    compute_units: int = 0
    pci_id: int | None = None  # of the device, on AMD
    # Whether the build has the Hopper kernels, and they are not switched off.
    allows_hopper: bool = field(default_factory=hopper_is_on)

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def sm(self) -> int:
        return sm_of(self.arch)

    @property
    def runs_hopper(self) -> bool:
        return self.arch == "sm_90" and self.allows_hopper

    @property
    def has_bf16_math(self) -> bool:
        """Whether it has a plain product of BF16 values, beside the matrix instructions."""
        return self.sm >= 80

    @property
    def has_scaled_fp4(self) -> bool:
        """Whether Triton has instructions here that take MXFP4's codes and scales as they are."""
        return self.arch == "gfx950"

    @property
    def has_int8_mma(self) -> bool:
        """Whether csrc/gguf/gguf_mma.cu runs here."""
        return self.sm >= 80

    @property
    def names(self) -> tuple[str, ...]:
        """Those under which a profile can be for this GPU. A new profile gets the first."""
        own = () if is_nameless(self.name) else (self.name,)
        if not self.is_amd:
            return own or (f"{self.arch}, {self.compute_units} CUs",)
        card = self._instinct()
        if card is None:
            return f"AMD {self.arch}, {self.compute_units} CUs", *own
        whole = f"AMD Instinct {card.name}"
        if self.compute_units != card.compute_units:  # a partition, or a mask
            return (f"{whole}, {self.compute_units} CUs",)
        first = self.name if canonical_gpu(self.name) == canonical_gpu(whole) else whole
        return first, f"{whole} VF", *own

    def why_no_fp8(self) -> str | None:
        """Why FP8-block experts cannot run here, or None if they can."""
        if self.is_amd and not self.arch.startswith(("gfx942", "gfx95", "gfx12")):
            return f"FP8 needs gfx942, gfx950 or RDNA4 among AMD GPUs, and this one is {self.arch}"
        if 0 < self.sm < 89:
            return f"FP8 needs sm_89 or later among NVIDIA GPUs, and this one is {self.arch}"
        return None

    def _instinct(self) -> Card | None:
        """By its PCI id; else by its name; else by a size that only one card has."""
        size = (self.arch, self.compute_units)
        for cards in (
            [card for card in INSTINCT if self.pci_id in card.pci_ids],
            [card for card in INSTINCT if card == known_card(self.name)],
            [card for card in INSTINCT if (card.arch, card.compute_units) == size],
        ):
            if len(cards) == 1:
                return cards[0]
        return None


def canonical_gpu(name: str) -> str:
    """Without case, punctuation and brand: "AMD Instinct MI308X OAM" is "mi308x"."""
    return "".join(word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _BRANDS)


def is_nameless(name: str) -> bool:
    return canonical_gpu(name) in _NAMELESS


def known_card(name: str) -> Card | None:
    """An Instinct's name may go on, as in "MI300X VF"."""
    spelt = canonical_gpu(name)
    found = [card for card in INSTINCT if spelt.startswith(card.name.lower())]
    for arch, cards in _OTHERS.items():
        found += [Card(card, arch, n) for card, n in cards.items() if canonical_gpu(card) == spelt]
    return found[0] if found else None
