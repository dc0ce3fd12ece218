"""Real vLLM where it has no /metrics of its own, and with the flag on, off and on again."""

import re
import shutil
from dataclasses import replace

import psutil
import pytest
from support import serving
from support.scrapes import samples, totals

from integration.demo import latency
from integration.demo.agreement import MEDIAN_LIMIT, measure_agreement
from integration.demo.server import free_port, plugin_flag
from integration.demo.tiny_model import NUM_MOE_LAYERS

pytestmark = [pytest.mark.vllm, pytest.mark.serve]


def test_a_head_and_a_headless_node_each_export_their_own_rank(tiny, tmp_path, monkeypatch):
    port, other = free_port(), tmp_path / "other"
    other.mkdir()
    shared = [*serving.parallel(dp=2), "--data-parallel-size-local=1"]
    shared += ["--data-parallel-address=127.0.0.1", f"--data-parallel-rpc-port={free_port()}"]
    headless = ["--headless", "--data-parallel-start-rank=1", *plugin_flag(metrics={"port": port})]
    first = ["--api-server-count=1", "--root-path=/", *plugin_flag()]
    with (
        serving.start(tiny("v3"), shared + headless, other, wait=False) as node,
        serving.start(tiny("v3"), shared + first, tmp_path) as head,
    ):
        node = replace(node, port=port)
        assert len(list(head.stream([5, 6, 7], 4, engine=1))) == 4
        for server in (head, node):  # as a job does that cleans out TMPDIR
            latency.settled(server.get, ranks=1)
            (directory,) = serving.directories_of(server.process)
            shutil.rmtree(directory.rename(directory.with_name(f"removed-{directory.name}")))
        ours, theirs = (samples(latency.settled(one.get, ranks=1)) for one in (head, node))
        everyone = [psutil.Process(node.process.pid)]
        everyone += everyone[0].children(recursive=True)
        listening = [
            (process.pid, socket.laddr.ip)
            for process in everyone
            for socket in process.net_connections()
            if socket.status == psutil.CONN_LISTEN and socket.laddr.port == port
        ]
        assert listening == [(node.process.pid, "127.0.0.1")]
        serving.stop_and_see_no_directory_left(node)

    (count,) = totals(ours, "layer_duration_seconds_count").values()
    assert count >= 4 * NUM_MOE_LAYERS
    assert totals(theirs, "layer_duration_seconds_count") == {"1": count}
    assert totals(ours, "tokens_total") == {"0": 0}
    assert totals(theirs, "tokens_total") == {"1": 6 * NUM_MOE_LAYERS}


@pytest.mark.gpu  # the plugin refuses torch.compile on the CPU
def test_on_off_and_on_again_share_one_compile_cache(tiny, tmp_path):
    logs = []
    for flag in (plugin_flag(), [], plugin_flag()):
        with serving.start(tiny("v3"), flag, tmp_path) as server:
            gaps = measure_agreement(server, tiny("v3"), lengths=(3, 43))
            assert all(stage.median <= MEDIAN_LIMIT for stage in gaps.values())
            counts = [one.count for one in latency.parse(latency.settled(server.get)).values()]
            assert (len(counts), all(counts)) == (bool(flag), True)
        logs.append(server.log.read_text())
    print(*logs, sep="\n")
    assert [bool(re.search("Directly load", log)) for log in logs] == [False, False, True]
