"""Faults planted in a vLLM worker, to show that the serving tests would notice them:
--worker-extension-cls support.sabotage.Halve"""

from vllm.distributed import get_ep_group

from ep_plugin.experts.swiglu import Experts


def scale_expert_output(factor_of_rank):
    run = Experts.run

    def scaled(self, x, weights, ids, out, span, x_scales=None):
        run(self, x, weights, ids, out, span, x_scales)
        if span.counters is not None:  # the self-check at load is not timed, and would stop it
            out.mul_(factor_of_rank(get_ep_group().rank_in_group))

    Experts.run = scaled


class Halve:
    def init_worker_extension(self):
        scale_expert_output(lambda rank: 0.5)


class DropRank:
    def init_worker_extension(self):
        scale_expert_output(lambda rank: 0.0 if rank == 1 else 1.0)
