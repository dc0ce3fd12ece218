"""Real transports with one fault each. As a script, it is the command with the fault that
PLANTED names."""

import os
import signal
import sys
import time
from dataclasses import replace

import torch

from ep_plugin.tools.workloads.payload import Payload, as_integers
from ep_plugin.transports.base import Transport

RECEIVER, SOURCE = 1, 0


class Planted(Transport):
    """Strikes on RECEIVER in its `when`th step, at the first token from SOURCE that is for it.
    `hit` is then that token's number."""

    def __init__(self, inner, fault, rank, mine, when=0):
        super().__init__(inner.shape)
        self.name, self.plans, self.progress = inner.name, inner.plans, inner.progress
        self.inner, self.hit = inner, None
        self._fault, self._mine = fault, torch.tensor(mine)
        self._steps_left = when if rank == RECEIVER else -1

    def dispatch(self, *args):
        self._delivery = delivery = self.inner.dispatch(*args)
        self._strikes, self._steps_left = self._steps_left == 0, self._steps_left - 1
        if self._strikes and self._fault in IN_DISPATCH:
            ours = torch.isin(delivery.topk_ids.cpu(), self._mine)
            sources, tokens = Payload(self.shape.hidden, 0, "cpu").read_stamps(delivery.x.cpu())
            row, slot = (ours & (sources == SOURCE)[:, None]).nonzero()[0].tolist()
            self.hit, self._spare = int(tokens[row]), (~ours.any(1)).nonzero().flatten()
            delivery = getattr(self, self._fault)(delivery, row, slot) or delivery
        return delivery

    def combine(self, delivery):
        if self._strikes and self._fault in IN_PROCESS:
            getattr(self, self._fault)()
        out = self.inner.combine(self._delivery)
        if self._strikes and self._fault in IN_COMBINE:
            getattr(self, self._fault)(out)
        return out

    def close(self):
        self.inner.close()

    def flipped_bit(self, delivery, row, slot):
        as_integers(delivery.x)[row, 200] ^= 1

    def flipped_stamp(self, delivery, row, slot):
        bits = as_integers(delivery.x)
        bits[row, 1] ^= torch.iinfo(bits.dtype).min

    def wrong_scale(self, delivery, row, slot):
        as_integers(delivery.scales)[row, 1] += 1

    def no_scales(self, delivery, row, slot):
        return replace(delivery, scales=None)

    def wrong_weight(self, delivery, row, slot):
        as_integers(delivery.topk_weights)[row, slot] += 1

    def wrong_expert(self, delivery, row, slot):
        others = self._mine[self._mine != int(delivery.topk_ids[row, slot])]
        delivery.topk_ids[row, slot] = int(others[0])

    def dropped(self, delivery, row, slot):
        delivery.topk_ids[row] = -1

    def duplicated(self, delivery, row, slot):
        for field in (delivery.x, delivery.topk_ids, delivery.topk_weights, delivery.scales):
            if field is not None:
                as_integers(field)[self._spare[0]] = as_integers(field)[row]

    def stale_row(self, delivery, row, slot):
        as_integers(delivery.x)[self._spare[0]] = -1
        delivery.topk_ids[self._spare[0]] = int(self._mine[0])

    def swapped_return(self):
        """Rank 0 gets what was for rank 1, and the other way round."""
        bound = self._delivery.step.bound
        results = self._delivery.results[: 2 * bound]
        results.copy_(results.roll(bound, 0))

    def swapped_output(self, out):
        out[:2] = out[:2].flip(0)

    def flipped_output(self, out):
        as_integers(out)[0, 5] ^= 1

    def scaled_output(self, out):
        out *= 1.02

    def dies(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def stops(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def hangs(self):
        time.sleep(600)

    def raises(self):
        raise KeyError("planted")


IN_DISPATCH = (
    *("flipped_bit", "flipped_stamp", "wrong_scale", "no_scales", "wrong_weight", "wrong_expert"),
    *("dropped", "duplicated", "stale_row"),
)
IN_PROCESS = ("swapped_return", "dies", "stops", "hangs", "raises")
IN_COMBINE = ("swapped_output", "flipped_output", "scaled_output")


class Careless(Transport):
    """Takes every liberty of the contract: any order, and junk wherever it is allowed."""

    name = "careless"

    def __init__(self, inner, mine):
        super().__init__(inner.shape)
        self._inner, self._mine = inner, torch.tensor(mine)

    def dispatch(self, *args):
        real = self._inner.dispatch(*args)
        order = torch.randperm(len(real.x))
        ours = torch.isin(real.topk_ids[order], self._mine)

        def shuffled(tensor, keep):
            return as_integers(tensor)[order].masked_fill(~keep, -1).view(tensor.dtype)  # or NaN

        live = ours.any(1, keepdim=True)
        return replace(
            real,
            x=shuffled(real.x, live),
            topk_ids=shuffled(real.topk_ids, ours),
            topk_weights=shuffled(real.topk_weights, ours),
            scales=None if real.scales is None else shuffled(real.scales, live),
            results=torch.full_like(real.results, torch.nan),
            handle=(real, order),
        )

    def combine(self, delivery):
        real, order = delivery.handle
        real.results[order] = delivery.results
        return self._inner.combine(real)


if __name__ == "__main__":
    from ep_plugin import cli
    from ep_plugin.tools.ranks import supervisor, world

    def connect_and_plant(options, shape, device, ranks, mine, *rest, real=world.connect, **kw):
        connection = real(options, shape, device, ranks, mine, *rest, **kw)
        rank = ranks.rank if ranks else RECEIVER
        planted = Planted(
            connection.transport, os.environ["PLANTED"], rank, mine, when=2 * ("check" in sys.argv)
        )
        return replace(connection, transport=planted)

    world.connect = connect_and_plant
    supervisor.MARGIN_S = 1 if "--ranks=1" in sys.argv else supervisor.MARGIN_S
    cli.main()
