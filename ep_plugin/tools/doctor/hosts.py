"""Where a command's ranks will be, as far as it says, and how this host differs from theirs."""

from typing import Any, NamedTuple

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.options import Options
from ep_plugin.tools.doctor.findings import Check, DoctorRequest, Facts, Findings
from ep_plugin.transports.facts import ALONE, Topology
from ep_plugin.transports.mori.spec import why_no_mori
from ep_plugin.tuning.environment import mori_version

ON_ITS_HOST = "Run this on the server's host."
NAME_THE_GPU = "For a host with GPUs, name them, as in `ep-plugin doctor --gpu MI300X -- ...`."


class Layout(NamedTuple):
    ranks: int
    hosts: int
    stage: Topology  # of the first pipeline stage, whose ranks exchange tokens
    is_assumed: bool  # the count of hosts

    @property
    def ranks_per_host(self) -> int:
        return -(-self.ranks // self.hosts)


def lay_out(parallel: Any, hosts: int, gpus_per_host: int, on_cpu: bool) -> Layout:
    """`parallel` is vLLM's. The ranks fill one host after the other. `hosts` counts if over 1."""
    dp, local = parallel.data_parallel_size, parallel.data_parallel_size_local
    width = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    engine = width * parallel.pipeline_parallel_size
    placed_later = parallel.use_ray or parallel.data_parallel_backend == "ray"
    placed_later |= parallel.distributed_executor_backend == "external_launcher"
    placed_later |= parallel.data_parallel_external_lb or local == 0
    is_assumed = hosts == 1 and parallel.nnodes == 1 and placed_later
    if is_assumed:
        hosts = -(-dp * engine // gpus_per_host)
    elif hosts == 1:
        hosts = parallel.nnodes if parallel.nnodes > 1 else -(-dp // local)
    per_host = -(-dp * engine // hosts)
    members = [index * engine + rank for index in range(dp) for rank in range(width)]
    gpus = tuple(None if on_cpu else str(rank % per_host) for rank in members)
    stage = Topology(tuple(str(rank // per_host) for rank in members), gpus)
    return Layout(dp * engine, hosts, stage if len(members) > 1 else ALONE, is_assumed)


def check_hosts(
    check: Check,
    request: DoctorRequest,
    facts: Facts,
    layout: Layout,
    options: Options,
) -> Findings:
    if request.other_gpu:
        yield check.warning(
            f"the answer is for {request.other_gpu.name} hosts that have all they need. vLLM's CPU "
            "platform stands in, so vLLM's own checks and defaults for GPUs are missing",
            ON_ITS_HOST,
        )
        return
    if facts.device == "cpu":
        yield check.warning(
            "the answer is for the CPU, where vLLM changes settings: it turns dual-batch overlap "
            "off, compiles differently and fuses no shared experts. A host with GPUs gets another",
            NAME_THE_GPU,
        )
    elif layout.ranks_per_host > len(facts.gpus):
        yield check.warning(
            f"a host needs {layout.ranks_per_host} GPUs, and this one has {len(facts.gpus)}; the "
            "answer is for hosts with enough of them",
            f"{ON_ITS_HOST} If it has other hosts that the command does not count, give --hosts.",
        )
    if "hip" in facts.versions and layout.stage.on_gpus and layout.stage.num_hosts > 1:
        facts.versions |= {"mori": version} if (version := mori_version()) else {}
        facts.no_mori = why_no_mori(options.allow_untested, VLLM)
    if layout.is_assumed:
        text = f"the command does not place its ranks, so {layout.hosts} host(s) are assumed"
        yield check.warning(text, "If there are more, give --hosts.")
