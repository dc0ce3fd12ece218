import os
from importlib.util import find_spec

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from support import harness, processes
from support.processes import Processes

from ep_plugin.ops import extension
from ep_plugin.ops.device import describe

NO_GPU, NO_HOPPER = "no GPU", "no sm_90 GPU"
# These have tests of minutes, beside which the other worker would idle at the end of a run.
FIRST = ["test_serving_trained", "test_serving_monitored", "test_serving_ray", "test_lost_workers"]
FIRST += ["test_install", "test_build", "test_serving_recipes", "test_sglang_serving"]
FIRST += ["test_triton_builds"]

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support.cluster", "support.oracle", "support.transport_cases")
pytest.register_assert_rewrite("support.placed_layers")


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips", action="store_true", help="fail every skip other than for lack of a GPU"
    )
    parser.addoption(
        "--require-gpu", metavar="ARCH", help="stop unless the GPU's architecture starts with ARCH"
    )


def pytest_sessionstart(session):
    if wanted := session.config.getoption("--require-gpu"):
        arch = describe(torch.device("cuda" if torch.cuda.is_available() else "cpu")).arch
        if not arch.startswith(wanted):
            raise pytest.UsageError(f"--require-gpu={wanted}, but the device is {arch}")


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(FIRST)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(NO_GPU)
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("vLLM is not installed; `make test` installs it")
    processes.needs_vllm = bool(item.get_closest_marker("vllm"))


def pytest_terminal_summary(terminalreporter):
    """Prints what passing tests gave to record_property("summary", ...)."""
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            if name == "summary":
                terminalreporter.write_line(value)


def _judge_skip(report, config):
    if report.skipped and config.getoption("--strict-skips"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if reason not in (NO_GPU, NO_HOPPER):
            report.outcome, report.longrepr = "failed", f"skipped under --strict-skips: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judge_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judge_skip((yield), collector.config)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """made_once(name, make) is a folder that make(folder) filled, once for all xdist workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                (root / name).mkdir(exist_ok=True)
                make(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return get


@pytest.fixture(scope="session")
def simt(made_once):
    """simt(wave) is the path of the extension, built for the CPU at that wave size."""
    if problem := harness.why_not():
        pytest.skip(problem)
    folder = made_once("simt", harness.build)
    return lambda wave: folder / f"simt{wave}.so"


@pytest.fixture(params=["wave32", "wave64", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """Where the C++ kernels run: in the SIMT harness, or on the GPU."""
    if request.param == "gpu":
        return torch.device("cuda", 0)
    module = harness.load(request.getfixturevalue("simt")(int(request.param[4:])))
    module.seed(1)
    monkeypatch.setattr(extension, "_module", module)
    return torch.device("cpu")


@pytest.fixture
def hopper():
    if not describe(torch.device("cuda")).runs_hopper:
        pytest.skip(NO_HOPPER)


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    """cluster(kind, size) gives running ranks, which tests share while they stay in step."""
    from support.cluster import join

    running = {}

    def get(kind, size=2):
        if (kind, size) not in running or not running[kind, size].alive:
            transport, where = kind.split("-")
            simt = request.getfixturevalue("simt")(int(where[4:])) if "wave" in where else None
            store = tmp_path_factory.mktemp("ranks") / "store"
            device = "cuda:0" if where == "gpu" else "cpu"
            running[kind, size] = Processes(size, join, size, store, transport, device, simt)
        return running[kind, size]

    yield get
    for ranks in running.values():
        ranks.close()


@pytest.fixture(scope="module")
def vllm_ranks(tiny, tmp_path_factory):
    """vllm_ranks(tp, dp) gives running workers. Tests share them; one set runs at a time."""
    from support.in_vllm import become_worker

    running = {}

    def get(tp, dp):
        if not ((tp, dp) in running and running[tp, dp].alive):
            while running:
                running.popitem()[1].close()
            store = tmp_path_factory.mktemp("ranks") / "store"
            running[tp, dp] = Processes(dp * tp, become_worker, tiny("v3"), store, dp, tp)
        return running[tp, dp]

    yield get
    for ranks in running.values():
        ranks.close()


@pytest.fixture(scope="session")
def tiny(made_once):
    """tiny(name) is the folder of a tiny model: v3, v2-lite, mtp, fp8 or fp8-dequantized."""
    from integration.demo import tiny_model

    def write(folder):
        tiny_model.write_v3(folder / "v3")
        tiny_model.write_v2_lite(folder / "v2-lite")
        tiny_model.write_with_mtp(folder / "v3", folder / "mtp")
        tiny_model.write_fp8(folder / "v3", folder / "fp8", folder / "fp8-dequantized")

    return made_once("models", write).joinpath


@pytest.fixture(scope="session")
def tiny_v4(made_once):
    """tiny_v4(name) is the folder of flash or base, or of either + -dequantized."""
    from integration.demo.tiny_v4 import write_v4

    def write(folder):
        for name, expert_dtype in (("flash", "fp4"), ("base", "fp8")):
            write_v4(folder / name, folder / f"{name}-dequantized", expert_dtype)

    return made_once("v4", write).joinpath


@pytest.fixture(scope="session")
def tiny_gguf(made_once):
    """tiny_gguf(name) is the folder that support.gguf_files.make() fills: v3, v2-lite, small (a V3
    with five experts), old (a small V2-Lite with attn_kv_b in one piece), kimi-k2, or one of
    support.gguf_models.TINY or support.gguf_sparse.TINY."""
    from support import gguf_files, gguf_models, gguf_sparse

    def get(name):
        module = next((m for m in (gguf_models, gguf_sparse) if name in m.TINY), gguf_files)
        return made_once(f"gguf-{name}", lambda folder: module.make(name, folder))

    return get
