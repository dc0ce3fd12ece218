"""Real vLLM on real Ray: the ranks of every node are on the server's own /metrics."""

import subprocess
from importlib.util import find_spec

import pytest
from support import ray_cluster, serving
from support.scrapes import samples, totals

from integration.demo.server import plugin_flag
from integration.demo.tiny_model import NUM_MOE_LAYERS

pytestmark = [pytest.mark.vllm, pytest.mark.serve]

EXECUTOR = [*serving.parallel(tp=2), "--distributed-executor-backend=ray"]
BACKEND = [*serving.parallel(dp=2), "--data-parallel-backend=ray", "--data-parallel-size-local=1"]
BACKEND += ["--data-parallel-address=127.0.0.1", "--api-server-count=1"]


# The request has 6 tokens. Under TP each rank brings them all.
@pytest.mark.parametrize(
    ("arguments", "tokens"), [(EXECUTOR, [6, 6]), (BACKEND, [0, 6])], ids=["executor", "backend"]
)
def test_ranks_that_cannot_see_the_directory_are_scraped(tiny, tmp_path, arguments, tokens):
    if not (find_spec("ray") and find_spec("slim_cpu")):
        pytest.skip("needs Ray and the CPU build of vLLM, which `make test` installs without a GPU")
    if subprocess.run([*ray_cluster.UNSHARE, "true"], check=False).returncode:
        pytest.skip("this user may not make namespaces, which keep Ray off the network")
    first, second = ray_cluster.serve_and_scrape(tiny("v3"), arguments + plugin_flag(), tmp_path)
    for scrape in (first, second):
        assert "vllm:num_requests_running" in scrape
        assert totals(samples(scrape), "info") == {"0": 1, "1": 1}
        counted = totals(samples(scrape), "tokens_total").values()
        assert sorted(counted) == [count * NUM_MOE_LAYERS for count in tokens]
    assert "cannot export" not in (tmp_path / "log").read_text()
