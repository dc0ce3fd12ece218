"""Serves a GGUF file with the plugin, and compares its perplexity with llama.cpp's.

    python -m integration.gguf_perplexity MODEL.gguf [--text FILE]

It needs llama-perplexity on the PATH, and fails if the two are more than 1% apart.
"""

import argparse
import math
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from ep_plugin.tools.compare_servers.client import Client
from ep_plugin.tools.compare_servers.scoring import SAMPLE
from integration.demo.server import LIMIT_S, plugin_flag, serve

CHUNK, LIMIT = 512, 0.01
ENGINE = [f"--max-model-len={CHUNK + 1}", f"--max-num-batched-tokens={4 * CHUNK}"]
ENGINE += ["--kv-cache-memory-bytes=1G"]


def of_llama_cpp(model: Path, text: Path) -> float:
    command = ["llama-perplexity", "-m", str(model), "-f", str(text), "-c", str(CHUNK)]
    log = subprocess.check_output([*command, "--no-escape"], stderr=subprocess.STDOUT, text=True)
    (estimate,) = re.findall(r"Final estimate: PPL = ([\d.]+)", log)
    return float(estimate)


def of_server(client: Client, text: str) -> float:
    """As llama.cpp does, scores the second half of each whole chunk, which begins with any BOS."""
    tokens, start = (client.tokenize(part, special_tokens=True) for part in (text, ""))
    ends = range(CHUNK, len(tokens) + 1, CHUNK)
    chunks = [start + tokens[end - CHUNK + len(start) : end] for end in ends]
    scores = [score for each in client.complete(chunks, 1) for score in each.prompt[CHUNK // 2 :]]
    return math.exp(-fmean(score.logprob for score in scores))


def of_plugin(model: Path, text: Path, log: Path) -> float:
    with serve(model, ENGINE + plugin_flag(), log) as server:
        client = Client("server", f"127.0.0.1:{server.port}", LIMIT_S)
        return of_server(client, text.read_text("utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", type=Path, default=SAMPLE, help=f"of {2 * CHUNK} tokens or more")
    args = parser.parse_args()
    theirs = of_llama_cpp(args.model, args.text)
    with TemporaryDirectory() as folder:
        ours = of_plugin(args.model, args.text, Path(folder, "log"))
    print(f"llama.cpp {theirs:.4f}, ep-plugin {ours:.4f}: {ours / theirs - 1:+.2%}")
    sys.exit(abs(ours / theirs - 1) > LIMIT)


if __name__ == "__main__":
    main()
