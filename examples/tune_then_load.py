"""Tunes a profile on this host's GPUs, serves with it, and shows that each rank took it.

python examples/tune_then_load.py MODEL [--tune "FLAGS" | --profile FILE] [flags of vllm serve]
"""

import argparse
import json
import shlex
import subprocess
import sys
from typing import Any

from serve_and_scrape import complete, scrape, serving


def ep_plugin(*arguments: str) -> Any:
    """A command's JSON. Its progress, and why it failed, go to stderr."""
    command = [sys.executable, "-m", "ep_plugin", *arguments, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--tune", default="", help='for ep-plugin tune: "--ranks 8 --out r1"')
    source.add_argument("--profile", help="one that was tuned before")
    given, flags = parser.parse_known_args()

    profile = given.profile
    if profile is None:
        result = ep_plugin("tune", "--model", given.model, *shlex.split(given.tune))
        profile = result["profile"]
        print(f"{result['accepted']} of {result['proposed']} candidates passed, into {profile}")

    # A profile matches exactly, so the ranks and the capacity come from it. A miss stops the load.
    matching = ep_plugin("profiles", "export", profile, "--require-profile")["arguments"]
    print(shlex.join(["vllm", "serve", given.model, *matching]), flush=True)
    with serving(given.model, given.port, [*matching, *flags]) as url:
        print(f"'Hello' -> {complete(url, 'Hello')!r}")
        for sample in scrape(url):
            if sample.name == "ep_plugin_profile_status":
                line = "rank {ep_rank}, family {family}, capacity {capacity}: {outcome}"
                print(line.format(**sample.labels))


if __name__ == "__main__":
    main()
