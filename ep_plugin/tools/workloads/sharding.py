"""How a server with TP and no DP divides a layer's experts. This module does not need torch."""

import msgspec
from msgspec.structs import replace

from ep_plugin.errors import InputError
from ep_plugin.formats import is_gguf
from ep_plugin.tools.workloads.models import Model


class Sharding(msgspec.Struct, frozen=True):
    """Every rank has all the tokens. It holds a slice of each expert or, with `ep`, a share of the
    experts."""

    tp: int = 1
    ep: bool = False

    @property
    def shares(self) -> int:
        return self.tp if self.ep else 1

    def of(self, model: Model) -> Model:
        """With the intermediate size that a rank's experts have."""
        model.check_ranks(self.shares)
        slices, whole, weights = self.tp // self.shares, model.intermediate, model.weights
        block = 1 if is_gguf(weights.format) else max(weights.formats[0].block)
        if slices > 1 and whole % (slices * block):
            fitting = [n for n in range(1, 65) if whole % (n * block) == 0]
            into = f"whole blocks of {block}" if block > 1 else "equal parts"
            raise InputError(
                f"--tp {slices} cannot slice the intermediate size of {model.name}, which is "
                f"{whole}, into {into}. Add --ep, or choose --tp from {fitting}."
            )
        return replace(model, intermediate=whole // slices)


def read_sharding(tp: int | None, ep: bool, ranks: int | None) -> Sharding | None:
    """None where the options describe ranks that exchange tokens."""
    if tp is None:
        if ep:
            raise InputError("--ep goes with --tp. Under --ranks, the experts are always parallel.")
        return None
    if ranks not in (None, 1):
        raise InputError(
            "--tp is for a server without DP, and --ranks for one with DP and EP. Give one of "
            "them. With DP, --ranks is the DP size times the TP size."
        )
    return Sharding(tp, ep and tp > 1)
