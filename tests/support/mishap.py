"""Lets a test hold up or lose a vLLM worker at an exact point:
--worker-extension-cls support.mishap.Mishap

In the folder that FOLDER names, each worker writes `pid<rank>`. Once the test writes `plan`, rank 1
takes STEPS more steps, touches `struck` and does as planned. A signal from outside would be too
late on a GPU, and at no known point of a step.

| plan | rank 1 |
| SIGKILL, SIGSTOP | sends itself that signal, while its peer goes on into the step |
| outside S, gil S | sleeps there for S seconds, the second without releasing the GIL |
| inside S | takes S seconds more for one layer's experts, on a GPU within its graph |
| after | stops at the end of its next dummy step |
| warm-up S | sleeps that long in its warm-up |
"""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path
from traceback import extract_stack

import torch

FOLDER = "EP_PLUGIN_TEST_MISHAP_FOLDER"
STEPS = 32  # engines run up to 16 more after a request


class Mishap:
    def init_worker_extension(self):
        from vllm.distributed import get_ep_group
        from vllm.v1.worker import dp_utils as on_cpu
        from vllm.v1.worker.gpu import dp_utils as on_gpu

        from ep_plugin.experts.swiglu import Experts

        folder, rank = Path(os.environ[FOLDER]), get_ep_group().rank_in_group
        (folder / f"pid{rank}").write_text(str(os.getpid()))
        if rank != 1:
            return
        plan = _Plan(folder)
        if self.parallel_config.data_parallel_size > 1:
            # Each step starts with one of these all-reduces, also a step that replays a graph.
            _after(on_cpu, "_run_ar", plan.step)
            _after(on_gpu, "sync_cudagraph_and_dp_padding", plan.step)
        else:
            _after(self, "sample_tokens", plan.step)
        _after(
            sys.modules[self.compile_or_warm_up_model.__module__], "set_random_seed", plan.warm_up
        )
        _after(Experts, "run", plan.layer)
        _after(self, "execute_dummy_batch", plan.dummy_step_ended)


async def block_the_loop(request, call_next):
    """For --middleware: /block keeps the API server's event loop busy, as a long prompt may."""
    if request.url.path == "/block":
        time.sleep(8)
    return await call_next(request)


def _after(owner, name, action):
    stock = getattr(owner, name)

    def wrapped(*args, **kwargs):
        result = stock(*args, **kwargs)
        action()
        return result

    setattr(owner, name, wrapped)


class _Plan:
    def __init__(self, folder):
        self.folder, self.steps = folder, 0
        self.hold = torch.zeros(1, dtype=torch.int32, pin_memory=torch.cuda.is_available())

    def read(self):
        path = self.folder / "plan"
        what, _, seconds = (path.read_text() if path.exists() else "").partition(" ")
        return what, int(seconds or 0)

    def strike(self):
        (self.folder / "plan").unlink()
        (self.folder / "struck").touch()
        self.steps = 0

    def step(self):
        what, seconds = self.read()
        self.steps += what not in ("", "after", "warm-up")
        if self.steps <= STEPS:
            return
        self.strike()
        if what == "outside":
            time.sleep(seconds)
        elif what == "gil":
            ctypes.PyDLL(None).sleep(seconds)
        elif what == "inside":
            self.hold.numpy()[0] = 1
            threading.Timer(seconds, self.hold.numpy().fill, [0]).start()
        else:
            os.kill(os.getpid(), signal.Signals[what])

    def warm_up(self):
        what, seconds = self.read()
        if what == "warm-up" and any(f.name == "compile_or_warm_up_model" for f in extract_stack()):
            self.strike()
            time.sleep(seconds)

    def layer(self):
        if torch.cuda.is_available():
            from support.delay import wait_while

            return wait_while(self.hold)
        while self.hold.item():
            time.sleep(0.1)

    def dummy_step_ended(self):
        if self.read()[0] == "after":
            time.sleep(1)  # for the GPU to finish the step
            self.strike()
            os.kill(os.getpid(), signal.SIGSTOP)
