"""`make demo`: serve a tiny DeepSeek-V3 through the plugin, and show its accuracy and latency."""

import signal
import sys
import tempfile
from pathlib import Path

import torch

from ep_plugin.abi import PHASES
from integration.demo import latency, tiny_model
from integration.demo.agreement import MEDIAN_LIMIT, measure_agreement
from integration.demo.server import ServerError, plugin_flag, serve

LOG = Path("build/demo.log")


def main() -> None:
    gpus = torch.cuda.device_count()
    ranks = [] if gpus == 1 else ["--data-parallel-size=2", "--enable-expert-parallel"]
    where = torch.cuda.get_device_name() if gpus else "the CPU"
    LOG.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        print("Writing a tiny DeepSeek-V3 with random weights.", flush=True)
        tiny_model.write_v3(model)
        count = "two EP ranks" if ranks else "one rank"
        print(f"Starting vLLM with {count} on {where}; its log is {LOG}.", flush=True)
        arguments = [*ranks, "--api-server-count=1", "--served-model-name=tiny", *plugin_flag()]
        with serve(model, arguments, LOG) as server:
            for line in LOG.read_text().splitlines():
                if "ep-plugin: transport=" in line:
                    print(line[line.index("ep-plugin: ") :], flush=True)
            try:
                before = latency.parse(latency.settled(server.get))
                agreement = measure_agreement(server, model)
                after = latency.parse(latency.settled(server.get))
            except OSError as error:
                raise server.error(f"A scrape failed ({error})") from None

    print("\nLog-probability gap to transformers (FP32)")
    print(f"{'':10}{'tokens':>8}{'median':>10}{'p90':>10}")
    for stage, gaps in agreement.items():
        print(f"{stage:10}{gaps.tokens:8}{gaps.median:10.2g}{gaps.p90:10.2g}")

    print(f"\n{latency.NAME}, from /metrics")
    print(f"{'phase':10}{'rank':>5}{'calls':>8}{'p50 us':>10}{'p99 us':>10}")
    for rank, phase in sorted(after, key=lambda key: (PHASES.index(key[1]), key[0])):
        new = after[rank, phase].since(before[rank, phase])
        p50, p99 = (new.quantile(q) * 1e6 for q in (0.5, 0.99))
        print(f"{phase:10}{rank:5}{new.count:8}{p50:10.0f}{p99:10.0f}")
    if not ranks:
        print("One rank dispatches nothing, so it has only the experts phase.")

    if not after:
        sys.exit(f"\nFAILED: the plugin exported no metrics; see {LOG}.")
    if any(gaps.median > MEDIAN_LIMIT for gaps in agreement.values()):
        sys.exit(f"\nFAILED: a median gap is over {MEDIAN_LIMIT}.")
    print(f"\nThe answers agree with transformers: each median gap is within {MEDIAN_LIMIT}.")


if __name__ == "__main__":
    # The server has a session of its own, so only the clean-up in serve() ends it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        main()
    except ServerError as error:
        sys.exit(str(error))
