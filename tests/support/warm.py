"""Runs Python programs in forks of an interpreter that has imported torch or vLLM already.

A fork has imported nothing of the plugin's. Unlike a child of multiprocessing, it is a main
process, and it exits as a program does.
"""

import gc
import importlib
import inspect
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
import weakref
from functools import lru_cache
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path

# No import of torch or vLLM depends on a variable that starts like this.
_READ_LATER = ("PYTEST_", "EP_PLUGIN_", "PLANTED", "VLLM_CACHE_ROOT", "VLLM_SERVER_DEV_MODE")


def popen(module, command, *, env, **options):
    """As subprocess.Popen, with tests/ on the PYTHONPATH of `env`. `python -m NAME ...` and
    `python FILE ...` start with `module` imported, unless there is a GPU for it to open."""
    import torch

    is_program = command[1] == "-m" or str(command[1]).endswith(".py")
    if not is_program or torch.cuda.is_available():
        return subprocess.Popen(command, env=env, **options)
    early = frozenset(item for item in env.items() if not item[0].startswith(_READ_LATER))
    return _Fork(_interpreter(module, early), command, env=env, **options)


class _Interpreter:
    def __init__(self, module, variables):
        self._lock, (self._pipe, theirs) = threading.Lock(), Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), module],
                env=dict(variables),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        weakref.finalize(self, lambda: (process.kill(), process.wait()))
        with process.stdout:
            said = process.stdout.read()
        assert said.endswith("ready\n"), said

    def ask(self, request, streams=()):
        with self._lock:
            self._pipe.send(request)
            if streams:
                with _socket_of(self._pipe) as channel:
                    sendfds(channel, streams)
            return self._pipe.recv()


_interpreter = lru_cache(4)(_Interpreter)  # one that drops out lasts as long as its _Forks


class _Fork(subprocess.Popen):
    def __init__(self, interpreter, command, **options):
        self._interpreter, self._polling = interpreter, threading.Lock()
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        streams = [given["p2cread"], given["c2pwrite"], given["errwrite"]]
        program = [*map(str, given["args"][1:])], given["env"], given["cwd"] or Path.cwd()
        self.pid = self._interpreter.ask(
            (*program, given["start_new_session"]),
            [inherited if fd == -1 else fd for inherited, fd in enumerate(streams)],
        )
        ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        self._close_pipe_fds(*map(given.get, ends))

    def poll(self):
        with self._polling:
            if self.returncode is None:
                self.returncode = self._interpreter.ask(self.pid)
        return self.returncode

    def wait(self, timeout=None):
        start = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode


def _socket_of(pipe):
    return socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def _fork_on_request(pipe):
    """Returns only in a fork, with its arguments. A request is a program, or a pid to poll."""
    while True:
        request = pipe.recv()
        if isinstance(request, int):
            ended, status = os.waitpid(request, os.WNOHANG)
            pipe.send(os.waitstatus_to_exitcode(status) if ended else None)
            continue
        with _socket_of(pipe) as channel:
            streams = recvfds(channel, 3)
        if os.fork() == 0:
            break
        for fd in streams:
            os.close(fd)

    arguments, environment, folder, new_session = request
    if new_session:
        os.setsid()
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(folder)
    os.environ.update({k: v for k, v in environment.items() if k.startswith(_READ_LATER)})
    with pipe:
        pipe.send(os.getpid())
    return arguments


def _main(fd, module):
    importlib.import_module(module)
    assert "ep_plugin" not in sys.modules
    gc.freeze()
    print("ready", flush=True)
    for number in (1, 2):
        os.dup2(0, number)  # /dev/null

    arguments = _fork_on_request(Connection(int(fd)))
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], str(Path.cwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main(*sys.argv[1:])
