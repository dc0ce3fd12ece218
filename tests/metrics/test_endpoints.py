"""The way from the workers' pages to a scrape, and all that can go wrong on it."""

import errno
import fcntl
import gzip
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from prometheus_client import CollectorRegistry, Counter, make_asgi_app
from support.scrapes import Worker, samples, totals

from ep_plugin.engines.vllm import server_exit
from ep_plugin.engines.vllm.export import export_metrics
from ep_plugin.metrics import directory, endpoints, on_host
from ep_plugin.options import Metrics


@pytest.fixture
def workers(tmp_path, monkeypatch):
    """Three ranks, of which rank r has taken r + 1 steps."""
    monkeypatch.setenv(directory.VARIABLE, str(tmp_path))
    made = [Worker(rank, 3) for rank in range(3)]
    for rank, worker in enumerate(made):
        for _ in range(rank + 1):
            on_host.finish_layer(worker.counters, 0, 1, False, 1000)
            worker.refresh()
    return made


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ep_plugin"), "propagate", True)
    caplog.set_level(logging.INFO, "ep_plugin")
    return lambda: [record.getMessage() for record in caplog.records]


def steps(text=None):
    return totals(samples(text), "layer_duration_seconds_count")


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def get(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def test_each_rank_appears_once_also_after_it_has_restarted(workers):
    assert steps() == {"0": 1, "1": 2, "2": 3}
    Worker(1, 3).refresh()
    assert steps() == {"0": 1, "1": 0, "2": 3}
    assert directory.scrape().count(b"# TYPE ep_plugin_layer_duration_seconds ") == 1


def test_two_models_of_one_program_both_show(workers):
    Worker(0, 1, model="other").refresh()
    assert totals(samples(), "info", "model_name") == {"tiny": 3, "other": 1}


@pytest.mark.parametrize(
    "damage",
    [
        lambda page: page.write_bytes(b""),
        lambda page: page.write_bytes(page.read_bytes()[:999]),
        lambda page: page.write_bytes(bytes(4096)),
        lambda page: page.write_bytes(b'{"ep_plugin_info": "\xff"}'),
        lambda page: page.write_text("[1]"),
        lambda page: page.unlink() or page.symlink_to("nowhere"),
    ],
    ids=["empty", "cut", "zeros", "no-utf8", "other-json", "gone"],
)
def test_a_damaged_page_costs_only_its_own_rank_until_that_writes_again(
    workers, tmp_path, logged, damage
):
    damage(*tmp_path.glob("*-1-1.json"))
    (tmp_path / "2-2.draft").write_text("{")  # as a worker that was killed leaves it
    assert steps() == steps() == {"0": 1, "2": 3}
    (line,) = logged()
    assert "scrapes leave out" in line and "1-1.json" in line
    workers[1].refresh()
    assert steps() == {"0": 1, "1": 2, "2": 3}


def test_a_dead_workers_page_shows_its_age(workers):
    before = totals(samples(), "last_export_timestamp_seconds")
    workers[0].refresh()
    after = totals(samples(), "last_export_timestamp_seconds")
    assert [after[rank] > before[rank] for rank in "012"] == [True, False, False]


@pytest.mark.parametrize("failure", [errno.EROFS, errno.ENOSPC, "device"])
def test_a_failed_export_is_logged_once_and_tried_again(workers, logged, monkeypatch, failure):
    def fail(*_):
        raise RuntimeError("a trap") if failure == "device" else OSError(failure, "no room")

    workers[0].counters.tokens += 5
    with monkeypatch.context() as patch:
        if failure == "device":
            patch.setattr(workers[0].exporter, "_read", fail)
        else:
            patch.setattr(Path, "write_bytes", fail)  # root may write to a read-only directory
        for _ in range(3):
            workers[0].refresh()
    (line,) = logged()
    assert "rank 0 cannot export its metrics, and serves on" in line
    assert steps() == {"0": 1, "1": 2, "2": 3}
    workers[0].refresh()
    assert totals(samples(), "tokens_total")["0"] == 5 and "exports again" in logged()[-1]


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The directory that `create` will make. Its keeper ends with the test."""
    path = tmp_path / "tmp" / f"ep-plugin-{os.getpid()}-{'0' * 32}"
    monkeypatch.setenv(directory.VARIABLE, str(path))
    monkeypatch.setattr(directory, "KEEP_S", 0.01)
    yield path
    directory._keepers.pop(path).end()
    assert not path.is_dir() or path.is_symlink() or path.stat().st_uid != os.geteuid()


def shows(worker):
    worker.refresh()
    return "0" in totals(samples(), "info")


def test_without_a_directory_both_ends_say_so_and_export_once_there_can_be_one(own, logged):
    own.parent.write_text("in the way")
    directory.create()
    worker = Worker()
    assert not shows(worker) and directory.scrape() == b""
    first, second = logged()
    assert "set TMPDIR to a writable one" in first and "cannot export" in second
    own.parent.unlink()
    eventually(lambda: shows(worker))


@pytest.mark.parametrize(
    "mishap",
    [
        lambda own: shutil.rmtree(own.rename(own.with_name("removed"))),
        lambda own: own.parent.rename(own.parent.with_name("removed")),
        lambda own: own.chmod(0o755),
    ],
    ids=["directory", "tmpdir", "opened"],
)
def test_the_directory_comes_back_as_private_and_locked_as_it_was(own, mishap):
    def is_locked():
        folder = os.open(own, os.O_RDONLY)
        try:
            return bool(fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            return True
        finally:
            os.close(folder)

    directory.create()
    worker = Worker()
    assert shows(worker)
    mishap(own)
    eventually(lambda: shows(worker) and own.stat().st_mode & 0o777 == 0o700)
    eventually(is_locked)


@pytest.mark.parametrize("what", ["link", "another user's"])
def test_what_has_taken_the_directorys_name_is_not_used_or_removed(own, monkeypatch, logged, what):
    other = own if what == "another user's" else own.with_name("other")
    other.mkdir(parents=True)
    (other / "theirs.json").write_text('{"ep_plugin_info": "theirs"}')
    if what == "link":
        own.symlink_to(other)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: -1)
        monkeypatch.setattr(directory, "_our_uid_in", lambda _: -1)
    directory.create()
    assert not shows(Worker()) and directory.scrape() == b""
    assert all("is not a directory of this user's" in line for line in logged())
    directory._keepers[own].end()
    assert [path.name for path in own.iterdir()] == ["theirs.json"]


def test_a_file_system_may_give_our_files_another_owner(own, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: -1)
    directory.create()
    assert shows(Worker())


LIFE = """
import multiprocessing, os, sys
from pathlib import Path
from ep_plugin.engines.vllm import register
from ep_plugin.metrics import directory

def start(name):
    directory.create()
    directory.write_page(name, {"ep_plugin_info": name + "\\n"})
    assert directory.scrape().decode().splitlines()[2:] == [name]

register()
assert not os.listdir(sys.argv[1]) and directory.scrape() == b""
start("first")
start("second")  # a later engine of this process
(own,) = Path(sys.argv[1]).iterdir()
assert own.stat().st_mode & 0o777 == 0o700
for target, arguments in ((int, []), (start, ["child"])):  # a worker, and a server of its own
    child = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0 and list(own.parent.glob("*/*")) == [own / "second.json"]
"""


def test_the_directory_is_private_to_one_server_and_goes_with_it(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != directory.VARIABLE}
    environment["TMPDIR"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", LIFE, tmp_path], env=environment, check=True, umask=0)
    assert not list(tmp_path.iterdir())


def test_a_later_server_removes_the_directory_of_a_killed_one_and_no_other(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != directory.VARIABLE}
    script = (
        "from ep_plugin.metrics import directory; directory.create(); print(flush=True); input()"
    )

    @contextmanager
    def server(age_s):
        with subprocess.Popen(
            [sys.executable, "-c", script], env=environment | {"TMPDIR": str(tmp_path)},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        ) as process:  # fmt: skip
            process.stdout.readline()
            (path,) = tmp_path.glob(f"ep-plugin-{process.pid}-*")
            os.utime(path, (0, time.time() - age_s))
            try:
                yield path
            finally:
                process.kill()

    with server(age_s=2 * directory.ABANDONED_S) as long_loading:
        with server(age_s=0) as just_killed, server(age_s=2 * directory.ABANDONED_S) as long_dead:
            pass
        assert long_dead.exists()
        with server(age_s=0) as latest:
            assert set(tmp_path.iterdir()) == {long_loading, just_killed, latest}


@pytest.fixture
def port():
    yield endpoints.listen("127.0.0.1", 0)
    server = endpoints._listening.pop(("127.0.0.1", 0))
    server.shutdown()
    server.server_close()


def test_the_port_serves_all_ranks_beside_a_caller_that_says_nothing(workers, port):
    with socket.create_connection(("127.0.0.1", port)):
        status, text = get(port, "/metrics?x=1")
    assert (status, steps(text)) == (200, {"0": 1, "1": 2, "2": 3})
    assert get(port, "/")[0] == 404
    assert endpoints.listen("127.0.0.1", 0) == port  # for a second engine of this process


def test_a_port_that_is_taken_is_named_and_used_once_it_is_free(workers, logged, monkeypatch):
    monkeypatch.setattr(endpoints, "RETRY_S", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert [endpoints.listen("127.0.0.1", port) for _ in range(2)] == [None, None]
        (line,) = logged()
    assert f"cannot listen on 127.0.0.1:{port} (" in line and "a port of its own" in line
    eventually(lambda: not endpoints._awaited)
    assert steps(get(port, "/metrics")[1]) == {"0": 1, "1": 2, "2": 3}
    server = endpoints._listening.pop(("127.0.0.1", port))
    server.shutdown()
    server.server_close()


@pytest.mark.vllm  # for FastAPI
@pytest.mark.parametrize("root", ["", "/behind/a/proxy"])
def test_the_middleware_adds_to_a_scrape_and_to_nothing_else(workers, root):
    from fastapi import FastAPI, Response
    from fastapi.testclient import TestClient

    registry, app = CollectorRegistry(), FastAPI(root_path=root)
    Counter("theirs", "help", registry=registry).inc(4)
    app.post("/metrics")(lambda: Response("posted"))
    app.get("/other")(lambda: Response(gzip.compress(b"x"), headers={"content-encoding": "gzip"}))
    app.get("/metrics")(lambda fail=200: Response("theirs_total 4\n", int(fail)))
    app.mount("/metrics", make_asgi_app(registry))
    app.add_middleware(endpoints.AppendMetrics)
    asks = {"accept": "application/openmetrics-text; version=1.0.0", "accept-encoding": "gzip"}
    client = TestClient(app, headers=asks)

    for path in ("/metrics", "/metrics/"):
        reply = client.get(root + path)
        assert steps(reply.text) == {"0": 1, "1": 2, "2": 3}
        assert [s.value for s in samples(reply.text) if s.name == "theirs_total"] == [4]
        assert int(reply.headers.get("content-length", len(reply.content))) == len(reply.content)
    assert client.get(f"{root}/metrics?fail=500").text == "theirs_total 4\n"
    assert (client.post(f"{root}/metrics").text, client.get(f"{root}/other").text) == (
        "posted",
        "x",
    )


@pytest.mark.vllm
@pytest.mark.parametrize(
    "root", [None, "/", "//", "/api", "/api/", "api", "/a/b", "/m", "/metric", "/metrics", "/v1"]
)
def test_under_any_root_path_ours_are_wherever_vllms_are(workers, root):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    app = FastAPI()
    app.root_path = root  # as vLLM sets it
    app.get("/metrics")(lambda: "theirs")
    app.get("/v1/models")(lambda: "other")
    app.add_middleware(endpoints.AppendMetrics)
    client, served = TestClient(app, follow_redirects=False), 0
    for prefix in {"", root or "", (root or "").rstrip("/")}:  # a proxy may strip it, or not
        prefix = prefix if prefix.startswith("/") else ""
        text = client.get(f"http://testserver{prefix}/metrics").text
        assert ("ep_plugin_info{" in text) == ("theirs" in text)
        served += "theirs" in text
        assert "ep_plugin" not in client.get(f"http://testserver{prefix}/v1/models").text
    assert served


@pytest.mark.parametrize(
    ("launcher", "api_server", "port"),
    [
        ("mp", (1, 0), 9400),
        ("mp", (2, -1), 9400),
        ("mp", (2, 0), None),
        ("torchrun", (1, 0), 9403),
        ("supervisor", (1, 0), 9405),
    ],
)
def test_only_who_starts_engines_listens_and_front_ends_of_one_flag_spread_out(
    monkeypatch, launcher, api_server, port
):
    monkeypatch.setenv("LOCAL_RANK", "3")
    if launcher == "supervisor":
        monkeypatch.setenv(server_exit._VARIABLE, "supervised")
    parallel = SimpleNamespace(
        distributed_executor_backend="external_launcher" if launcher == "torchrun" else "mp",
        data_parallel_rank=5, _api_process_count=api_server[0], _api_process_rank=api_server[1],
        data_parallel_backend="mp", use_ray=False,
    )  # fmt: skip
    with (
        mock.patch.object(endpoints, "listen") as listen,
        mock.patch.object(directory, "create") as create,
    ):
        export_metrics(SimpleNamespace(parallel_config=parallel), Metrics(port=9400))
    assert listen.mock_calls == [mock.call("127.0.0.1", port)] * bool(port)
    assert create.called == bool(port)
