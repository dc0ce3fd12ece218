"""Lets a test lose a vLLM worker at an exact point: --worker-extension-cls support.mishap.Mishap

In the folder that FOLDER names, each worker writes `pid<rank>`, and `status<rank>` if it leaves by
os._exit(). Once the test writes `plan`, rank 1 takes STEPS more steps, touches `struck` and does as
planned. A signal from outside would be too late on a GPU, and at no known point of a step.
Once it writes `stop_after`, rank 1 stops at the end of its next dummy step.
"""

import itertools
import os
import signal
import threading
import time
from pathlib import Path

FOLDER = "EP_PLUGIN_TEST_MISHAP_FOLDER"
STEPS = 32  # engines run up to 16 more after a request


class Mishap:
    def init_worker_extension(self):
        from vllm.distributed import get_ep_group
        from vllm.v1.worker import dp_utils as on_cpu
        from vllm.v1.worker.gpu import dp_utils as on_gpu

        folder, rank = Path(os.environ[FOLDER]), get_ep_group().rank_in_group
        (folder / f"pid{rank}").write_text(str(os.getpid()))
        _record_exit(folder / f"status{rank}")
        if rank == 1:
            # Each step starts with one of these all-reduces, also a step that replays a graph.
            on_cpu._run_ar = _with_mishap(on_cpu._run_ar, folder)
            on_gpu.sync_cudagraph_and_dp_padding = _with_mishap(
                on_gpu.sync_cudagraph_and_dp_padding, folder
            )
            self.execute_dummy_batch = _then_stop(self.execute_dummy_batch, folder)


def _then_stop(step, folder):
    def wrapped():
        result = step()
        if (folder / "stop_after").exists():
            time.sleep(1)  # for the GPU to finish the step
            (folder / "struck").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return result

    return wrapped


def _record_exit(path):
    leave, pid = os._exit, os.getpid()

    def recorded(status):
        if os.getpid() == pid:
            path.write_text(str(status))
        leave(status)

    os._exit = recorded


def _with_mishap(all_reduce, folder):
    steps = itertools.count()

    def wrapped(*args, **kwargs):
        if not (folder / "plan").exists() or next(steps) != STEPS:
            return all_reduce(*args, **kwargs)
        plan = (folder / "plan").read_text()
        if plan != "hang":
            all_reduce(*args, **kwargs)  # so the peer goes on, to wait in a phase of ours
        (folder / "struck").touch()
        if plan != "hang":
            os.kill(os.getpid(), signal.Signals[plan])
        threading.Event().wait()

    return wrapped
