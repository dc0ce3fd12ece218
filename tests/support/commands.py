"""Runs the command as a user does, alone or under torchrun."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from integration.demo.server import ENVIRONMENT, free_port
from support import warm

COMMAND, PLANTED = ("-m", "ep_plugin"), (str(Path(__file__).with_name("planted.py")),)
TIMEOUT_S = 300


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def document(self):
        return json.loads(self.stdout)

    @property
    def messages(self):
        return [line for line in self.stderr.splitlines() if line.startswith("ep-plugin: ")]

    def error(self, status):
        """The message of a clean failure under --json, which both streams must give."""
        assert self.status == status, self.stderr
        assert "Traceback" not in self.stderr
        assert self.document["ok"] is False
        assert self.messages == [f"ep-plugin: {self.document['error']}"]
        return self.document["error"]


@contextmanager
def started(*args, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    popen = partial(warm.popen, "torch") if variables.keys() <= {"PLANTED"} else subprocess.Popen
    with popen(
        [sys.executable, *map(str, args)],
        env=environment | ENVIRONMENT | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun passes this on to its ranks
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def finish(process):
    """Its ranks hold the same pipes, so this also waits for them to be gone."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_S)
    return Outcome(process.returncode, stdout, stderr)


def run(*args, planted=None, **variables):
    variables |= {"PLANTED": planted} if planted else {}
    with started(*(PLANTED if planted else COMMAND), *args, **variables) as process:
        return finish(process)


def small_model(folder, **changes):
    """The folder of a model that has only its configuration."""
    config = {"hidden_size": 256, "n_routed_experts": 8, "num_experts_per_tok": 2}
    (folder / "small").mkdir(exist_ok=True)
    config |= {"moe_intermediate_size": 128} | changes
    (folder / "small" / "config.json").write_text(json.dumps(config))
    return folder / "small"


def wait_for_line(process, text):
    seen, deadline = "", time.monotonic() + TIMEOUT_S
    while text not in seen:
        more = os.read(process.stderr.fileno(), 4096).decode()
        assert more and time.monotonic() < deadline, seen
        seen += more


def on_hosts(hosts, ranks_per_host, *args, planted=None, script=PLANTED):
    """The outcomes of that many torchrun agents on loopback."""
    port, agents = free_port(), []
    with ExitStack() as stack:
        for host in range(hosts):
            place = [f"--nnodes={hosts}", f"--node-rank={host}"]
            place += [f"--nproc-per-node={ranks_per_host}"]
            place += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
            line = ["-m", "torch.distributed.run", *place, *(script if planted else COMMAND), *args]
            agents.append(stack.enter_context(started(*line, PLANTED=planted or "")))
        return [finish(agent) for agent in agents]
