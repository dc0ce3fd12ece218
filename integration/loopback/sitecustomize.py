"""Keeps torch's stores on loopback, in each process that has this folder on its PYTHONPATH.

A TCPStore listens on all addresses whatever host it is given, unless it is handed a socket.
"""

import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PARAMETERS = ["host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers"]
_PARAMETERS += ["multi_tenant", "master_listen_fd", "use_libuv"]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        stock = module.TCPStore.__init__

        def on_loopback(store: Any, *arguments: Any, **given: Any) -> None:
            given |= zip(_PARAMETERS, arguments, strict=False)
            is_local = given["host_name"] in ("127.0.0.1", "localhost")
            if is_local and given.get("is_master") and given.get("master_listen_fd") is None:
                with suppress(OSError):  # torch shares a port of this process, or says it is taken
                    listener = socket.create_server(("127.0.0.1", given["port"]))
                    given |= {"port": listener.getsockname()[1]}
                    given |= {"master_listen_fd": listener.detach()}
            stock(store, **given)

        module.TCPStore.__init__ = on_loopback


class _Finder:
    """It waits for torch's import, which many of these processes never need."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch.distributed" else None
        if spec is not None:
            spec.loader = _Loader(name, str(spec.origin))
        return spec


sys.meta_path.insert(0, _Finder())
