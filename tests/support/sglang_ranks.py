"""Starts the ranks of each of support.sglang_runs's cases, in SGLang's Python.

python -m support.sglang_ranks CASES.json RESULTS.json
"""

import faulthandler
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

LIMIT_S = 600


def run_rank(case, rank, folder, pipe):
    faulthandler.dump_traceback_later(LIMIT_S - 5)
    os.environ.update(case["variables"], NCCL_HOSTID=f"rank-{rank}")  # so that they may share a GPU
    lines, handler, logger = [], logging.Handler(), logging.getLogger("ep_plugin")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        result = import_module("support.in_sglang").run(case, rank, folder)
    except BaseException as error:
        result = dict(failure=f"{type(error).__name__}: {error}", trace=traceback.format_exc())
    modules = sorted(name for name in sys.modules if name.startswith("ep_plugin"))
    pipe.send(dict(result, log=lines, modules=modules))
    time.sleep(LIMIT_S)


def run_case(case):
    """Each rank's results. A fork spares the imports, where no GPU has been touched."""
    if case["device"] == "cpu":
        import_module("support.in_sglang")
    starter = multiprocessing.get_context("fork" if case["device"] == "cpu" else "spawn")
    pipes, processes, results = [], [], {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case["config"]))
        case["variables"]["TMPDIR"] = tempfile.tempdir = folder
        for rank in range(case["ranks"]):
            ours, theirs = starter.Pipe(duplex=False)
            processes.append(starter.Process(target=run_rank, args=(case, rank, folder, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            while len(results) < len(pipes) and not any("failure" in r for r in results.values()):
                pipe = wait([pipe for pipe in pipes if pipe not in results], LIMIT_S)[0]
                results[pipe] = pipe.recv()
        except (EOFError, IndexError):
            return [dict(failure="a rank has died or hung", trace="")]
        finally:
            tempfile.tempdir = None
            for process in processes:
                process.kill()
                process.join()
    return [results[pipe] for pipe in pipes if pipe in results]


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: run_case(case) for name, case in cases.items()}))
