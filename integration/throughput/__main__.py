"""Throughput and time to first token of `vllm serve` on a random V2-Lite: plugin and stock."""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ep_plugin.errors import LoadError
from ep_plugin.runtime.flag import read_options
from ep_plugin.tools.provenance import commit
from ep_plugin.version import version_of
from integration.demo.server import ServerError
from integration.throughput.benchmark import (
    KERNELS,
    PLUGIN,
    PLUGIN_OPTIONS,
    ServerBenchmark,
)
from integration.throughput.load import RequestLoad
from integration.throughput.model import SIZES, describe_model, write_model
from integration.throughput.report import STOCK, first_token_table, table

RESULTS = "results.json"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def counts(text: str) -> list[int]:
    return sorted(set(map(positive, text.split(","))))


def extra_server(text: str) -> tuple[str, dict[str, Any]]:
    found = re.fullmatch(r"([\w-]+)=(\{.*\})", text, re.DOTALL)
    if found is None or found[1] in (STOCK, PLUGIN):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a new name and the plugin's options, such as "
            """'quiet={"metrics": false}'"""
        )
    try:
        options = json.loads(found[2])
        if read_options({"ep_plugin": options}) is None:
            raise argparse.ArgumentTypeError(f"{found[1]} has the plugin off, as {STOCK} does")
    except (json.JSONDecodeError, LoadError) as error:
        raise argparse.ArgumentTypeError(f"{found[1]}: {error}") from None
    return found[1], options


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m integration.throughput", description=__doc__)
    add = parser.add_argument
    add("--format", choices=["bf16", "fp8"], default="bf16", help="of the weights")
    add("--size", choices=SIZES, default="v2-lite", help="tiny tries this program, also on a CPU")
    add("--concurrency", type=counts, default=[1, 8, 64], metavar="N,N")
    add("--prompt-tokens", type=positive, default=32, metavar="N")
    add("--output-tokens", type=positive, default=128, metavar="N")
    add("--long-prompt-tokens", type=positive, default=4096, metavar="N",
        help="for the time to first token")  # fmt: skip
    add("--repeats", type=positive, default=5, metavar="N")
    add("--also", type=extra_server, action="append", default=[], metavar="NAME=OPTIONS",
        help="one more server, with these options of the plugin")  # fmt: skip
    add("--kernels", action="store_true", help=f"profile one-token steps, into {KERNELS}")
    add("--out", type=Path, default=Path("build/throughput"), help=f"for {RESULTS} and the logs")
    given = parser.parse_args()
    if not torch.cuda.is_available() and (given.size, given.format) != ("tiny", "bf16"):
        parser.error("there is no GPU. The CPU runs only --size tiny, and not in FP8")
    if given.prompt_tokens < 8:
        parser.error("--prompt-tokens must be 8 or more, to compare the servers' answers")
    return given


def document(given: argparse.Namespace, benchmark: ServerBenchmark) -> dict[str, Any]:
    return dict(
        device=torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        versions={name: version_of(name) for name in ("vllm", "torch", "triton")},
        commit=commit(),
        size=given.size,
        format=given.format,
        load=asdict(benchmark.load),
        arguments=benchmark.arguments(),
        deep_gemm=os.environ.get("VLLM_USE_DEEP_GEMM") != "0",
        stock_kernels=benchmark.stock_kernels,
        servers={PLUGIN: PLUGIN_OPTIONS, **dict(given.also)},
        rows=[asdict(row) | {"ratio": row.ratio} for row in benchmark.rows],
        first_token=[asdict(row) | {"ratio": row.ratio} for row in benchmark.first_token_rows],
        validity=asdict(benchmark.validity()),
        problems=benchmark.validity().problems(),
    )


def main() -> None:
    given = parse()
    given.out.mkdir(parents=True, exist_ok=True)
    for name in (RESULTS, KERNELS):
        (given.out / name).unlink(missing_ok=True)
    config = describe_model(given.size, given.format == "fp8")
    load = RequestLoad(
        config.vocab_size, given.prompt_tokens, given.output_tokens, given.long_prompt_tokens
    )
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        write_model(config, model)
        benchmark = ServerBenchmark(
            config, model, load, given.concurrency, given.repeats, given.out, given.kernels
        )
        with closing(benchmark.run(dict(given.also))) as groups:
            for _ in groups:
                (given.out / RESULTS).write_text(json.dumps(document(given, benchmark), indent=1))

    validity = benchmark.validity()
    print(table(benchmark.rows), first_token_table(benchmark.first_token_rows), sep="\n\n")
    named = ", ".join(benchmark.stock_kernels["experts"]) or "kernels that its log does not name"
    print(f"\nStock's experts ran on {named}.")
    print(
        f"\nThe least even layer's load is that of {validity.effective_experts:.1f} of its "
        f"{validity.experts} experts. At least {validity.distinct_tokens:.0%} of a batch's tokens "
        f"differ. Log-probabilities are {max(validity.gaps_to_stock.values()):.2g} from stock's."
    )
    if problems := validity.problems():
        sys.exit(f"FAILED, and these figures do not count: {'; '.join(problems)}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # which stops the servers too
    try:
        main()
    except ServerError as error:
        sys.exit(str(error))
