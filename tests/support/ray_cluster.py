"""`vllm serve` on two nodes of real Ray, which cannot see the front end's temporary folder.

It all runs in namespaces of its own. The network has only loopback, because Ray listens on every
interface, and every process ends with the first. Ray's dashboard process is not started, as it
asks for cloud metadata even with the dashboard and the usage statistics off.
"""

import fcntl
import json
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
SCRIPT = [sys.executable, "-m", "support.ray_cluster"]
ADDRESS = "127.0.0.1:6379"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def serve_and_scrape(model, arguments, folder):
    """The scrapes after one request, and after the metrics' directory has then been removed."""
    from integration.demo.server import ENVIRONMENT
    from support import serving

    plugin = folder / "ray_cpu-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: ray_cpu\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nray_cpu = support.ray_cluster:name_platform\n"
    )
    environment = os.environ | ENVIRONMENT | serving.environment(folder)
    environment |= {
        "PYTHONPATH": f"{folder}{os.pathsep}{environment['PYTHONPATH']}",
        "VLLM_PLUGINS": "ray_cpu,ep_plugin",
        "RAY_ADDRESS": ADDRESS,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it looks for a route to a public address
        "RAY_DEDUP_LOGS": "0",
        "TORCH_COMPILE_DISABLE": "1",  # vLLM's own few kernels, for which the cache here is empty
    }
    with tempfile.TemporaryDirectory() as short:  # the path of a socket has 107 bytes
        command = [*UNSHARE, *SCRIPT, "serve", short, folder, model, *arguments]
        subprocess.run(command, env=environment, check=True, timeout=1200)
    return json.loads((folder / "scrapes").read_text())


def name_platform():
    return "support.ray_platform.RayCpu"


def _serve(short, folder, model, *arguments):
    from integration.demo.latency import settled
    from support import serving

    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    private, shared = Path(short, "front"), Path(short, "nodes")
    private.mkdir()
    shared.mkdir()
    os.environ |= {"TMPDIR": str(shared), "RAY_TMPDIR": short, "VLLM_RPC_BASE_PATH": str(shared)}
    nodes = subprocess.Popen(
        ["unshare", "--mount", *SCRIPT, "nodes", private], stdout=subprocess.PIPE, text=True
    )
    assert "ready\n" in nodes.stdout
    os.environ["TMPDIR"] = str(private)

    with serving.start(model, arguments, Path(folder)) as server:
        server.complete([5, 6, 7], 4)
        scrapes = [settled(server.get, ranks=2)]
        (directory,) = private.glob("ep-plugin-*")
        shutil.rmtree(directory.rename(private / "removed"))
        scrapes.append(settled(server.get, ranks=2))
        server.process.terminate()
        server.process.wait(120)
    assert not list(private.glob("ep-plugin-*"))
    Path(folder, "scrapes").write_text(json.dumps(scrapes))


def _nodes(hidden):
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "none", hidden], check=True)
    Node.start_api_server = lambda *_, **__: None
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # each node has one rank, on the CPU
    cluster = Cluster()
    quiet = {"num_gpus": 1, "include_dashboard": False, "no_monitor": True}
    cluster.add_node(node_ip_address="127.0.0.1", gcs_server_port=6379, **quiet)
    cluster.add_node(node_ip_address="127.0.0.2", **quiet)
    print("ready", flush=True)
    time.sleep(3600)


if __name__ == "__main__":
    {"serve": _serve, "nodes": _nodes}[sys.argv[1]](*sys.argv[2:])
