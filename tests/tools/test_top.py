"""`ep-plugin top`, on made-up ranks whose true rates are known."""

import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import pytest
from rich.console import Console
from support.commands import COMMAND, TIMEOUT_S, finish, run, started

from ep_plugin.cli.top_screen import draw
from ep_plugin.errors import InputError, RunError
from ep_plugin.tools.http import metrics_url
from ep_plugin.tools.top import history
from ep_plugin.tools.top.history import History
from ep_plugin.tools.top.readings import parse
from ep_plugin.tools.top.view import make_view
from ep_plugin.tools.top.watch import Watch

VLLM = '# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running{engine="0"} 1\n'
LAYERS = 2


def exported(
    rank, at, *, size=2, calls=50, exchange=0.1, waits=None, load=600, stall=0, model="m", busy=None
):
    """A rank's lines at its own time `at`, after `busy` seconds at the given rates."""
    busy = at if busy is None else busy
    model = model.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")

    def line(name, value, **labels):
        labels = {"model_name": model, "engine": rank, "ep_rank": rank} | labels
        text = ",".join(f'{label}="{value}"' for label, value in labels.items())
        return f"ep_plugin_{name}{{{text}}} {value}\n"

    lines = [
        line("info", 1, ranks=size, transport="peer" if waits else "mori", wire="fp8"),
        line("last_export_timestamp_seconds", 1.7e9 + at),
        line("stall_seconds", stall),
        line("tokens_total", 4 * calls * busy),
        *(line("expert_tokens_total", load / LAYERS * busy, layer=i) for i in range(LAYERS)),
        *(line("peer_wait_seconds_total", w * busy, peer=p) for p, w in (waits or {}).items()),
    ]
    for phase, share, p50 in (
        ("dispatch", exchange / 4, 12e-6),
        ("experts", 0.1, 2e-3),
        ("combine", exchange * 3 / 4, 250e-6),
    ):
        # Many prefills long ago, one a moment ago, and now only decoding.
        for batch, number, seconds, median in (
            ("1-8", calls * busy, share * busy, p50),
            ("65-512", 1, 1, 100 * p50),
            ("513+", 10**6, 10**4, float("nan")),
        ):
            labels = {"phase": phase, "batch": batch}
            lines += [line("phase_latency_seconds_count", number, **labels)]
            lines += [line("phase_latency_seconds_sum", seconds, **labels)]
            for quantile, factor in ((0.5, 1), (0.95, 2), (0.99, 3), (0.999, 4)):
                lines += [
                    line("phase_latency_seconds", median * factor, **labels, quantile=quantile)
                ]
    return "".join(lines)


def view_of(*scrapes, batch=None):
    """The last view of scrapes that are two seconds apart."""
    past = History(2)
    for index, text in enumerate(scrapes):
        trends = past.update(parse(text), 2 * index)
    return make_view(trends, [], batch)


def steady(*ranks, **options):
    def scrape(at):
        return "".join(exported(i, at, size=len(ranks), **rank) for i, rank in enumerate(ranks))

    return view_of(scrape(10), scrape(12), **options)


def shown(view, width=200):
    console = Console(width=width, force_terminal=False, color_system=None)
    with console.capture() as capture:
        console.print(draw(view))
    return capture.get()


def straggling(at):
    return VLLM + exported(0, at, waits={1: 0.5}) + exported(1, at, waits={0: 0.05})


@contextmanager
def serving(reply):
    """reply(n) is the body of the nth request, or a status, or the whole reply as bytes."""
    requests = count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = reply(next(requests)) if self.path == "/metrics" else 404
            if isinstance(body, int):
                self.send_error(body)
            elif isinstance(body, bytes):
                self.wfile.write(body)
            else:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def once(*addresses, timeout_s=60):
    return Watch([metrics_url(address) for address in addresses], 0, timeout_s, None).once()


@pytest.mark.parametrize("basis", ["measured", "inferred"])
def test_each_stage_of_a_pipeline_has_its_own_layers_and_waits(basis):
    """The second stage is on the engine's transport, which shows no load."""

    def page(rank, at):
        waiting = 0.5 * (rank == 0)
        waits = {rank ^ 2: waiting} if basis == "measured" else None
        text = exported(rank, at, size=4, exchange=waiting + 0.25 * (1 - rank % 2), waits=waits)
        return text.replace("{", f'{{pp_stage="{rank % 2}",')

    def scrape(at):
        pages = [page(rank, at) for rank in range(4)]
        pages[1::2] = [re.sub(".*expert_tokens_total.*\n", "", text) for text in pages[1::2]]
        pages[1] = pages[1].replace('ranks="4"', 'ranks="4",layers="5"')
        return "".join(pages)

    view = view_of(scrape(10), scrape(12))
    assert [row.tokens_per_s for row in view.ranks[:2]] == [200 / LAYERS, 200 / 5]
    assert (view.late_rank, view.late_share, view.late_basis) == (2, pytest.approx(0.5), basis)
    assert [row.wait_share for row in view.ranks] == pytest.approx([0.5, 0, 0, 0])
    assert ([row.load_share for row in view.ranks], view.imbalance) == ([0.5, None] * 2, 1)


def test_rates_are_over_each_ranks_own_clock():
    view = view_of(
        exported(0, 10, load=900) + exported(1, 500, load=300),
        exported(0, 13, load=900) + exported(1, 501, load=300),
    )
    assert [row.calls_per_s for row in view.ranks] == [50, 50]
    assert [row.tokens_per_s for row in view.ranks] == [200 / LAYERS] * 2
    assert [row.load_share for row in view.ranks] == [0.75, 0.25]
    assert view.imbalance == 1.5


def test_rates_forget_what_is_older_than_the_interval():
    view = view_of(*(exported(0, at, busy=min(at, 12)) for at in (10, 12, 14)))
    assert (view.ranks[0].calls_per_s, view.ranks[0].state) == (0, "idle")


def test_quantiles_are_of_the_busiest_batch_class_or_of_the_chosen_one():
    for batch, expected, p50, p99 in [
        (None, "1-8", 2e-3, 6e-3),
        ("65-512", "65-512", 0.2, 0.6),
        ("513+", "513+", None, None),
    ]:
        view = steady({}, {}, batch=batch)
        experts = view.ranks[1].phases["experts"]
        assert (view.batch, experts.p50_s, experts.p99_s) == pytest.approx((expected, p50, p99))


@pytest.mark.parametrize(
    ("waits", "late"),
    [
        ([{1: 0.45}, {0: 0.12}], 1),
        ([{1: 0.15}, {0: 0.0}], None),  # always last, but by little
        ([{1: 0.35}, {0: 0.3}], None),  # they take turns
        ([{1: 0.0}, {0: 0.0}], None),
        ([{2: 0.3, 1: 0.05}, {2: 0.3}, {0: 0.02}, {2: 0.25, 0: 0.05}], 2),
        ([{2: 0.1}, {2: 0.1}, {0: 0.0}, {2: 0.1}], None),  # a mean, and not a sum
    ],
)
def test_the_late_rank_by_measured_waits(waits, late):
    view = steady(*({"waits": by_peer} for by_peer in waits))
    assert (view.late_rank, view.late_basis) == (late, "measured")
    assert [row.wait_share for row in view.ranks] == pytest.approx([sum(w.values()) for w in waits])
    assert ("No rank is late." if late is None else f"Rank {late} is late") in shown(view)


@pytest.mark.parametrize(
    ("exchange", "late"),
    [
        ([0.6, 0.1], 1),
        ([0.1, 0.6, 0.55, 0.6], 0),
        ([0.1, 0.02], None),
        ([0.6, 0.1, 0.15, 0.6], None),  # neither is clearly the shortest
    ],
)
def test_the_late_rank_by_inference(exchange, late):
    view = steady(*({"exchange": share} for share in exchange))
    assert (view.late_rank, view.late_basis) == (late, "inferred")
    assert "inferred" in shown(view)


def test_traffic_that_starts_between_two_ranks_exports_makes_neither_late():
    before = exported(0, 10, busy=0) + exported(1, 10.9, busy=0)
    after = exported(0, 12, busy=0.2, exchange=0.7) + exported(1, 12.9, busy=1.1, exchange=0.7)
    assert view_of(before, after).late_rank is None


def test_an_idle_server_names_none_whatever_happened_before():
    view = view_of(*(
        exported(0, at, busy=9, waits={1: 0.9}) + exported(1, at, busy=9, waits={0: 0})
        for at in (10, 12)
    ))  # fmt: skip
    assert (view.late_rank, view.imbalance) == (None, None)
    assert "The server is idle." in shown(view)


def test_one_rank_of_two_cannot_tell_who_is_late():
    view = view_of(*(exported(0, at, waits={1: 0.4}) for at in (10, 12)))
    assert (view.late_rank, view.missing_ranks) == (None, [1])
    assert "Not seen: rank 1 of 2. Give the URL of each host." in shown(view)


def test_a_silent_rank_and_those_that_stall_for_it():
    scrapes = [exported(0, 10 + s, busy=10, stall=s) + exported(1, 10) for s in (0, 2, 4)]
    assert view_of(*scrapes[:2]).ranks[1].state == "measuring"
    view = view_of(*scrapes)
    assert [(row.state, row.calls_per_s) for row in view.ranks] == [
        ("stalled", 0),
        ("silent", None),
    ]
    assert "stopped, dead or busy: rank 1." in shown(view) and "inside a step: rank 0." in shown(
        view
    )


def test_a_rank_that_holds_the_group_up_is_named_with_its_place_until_it_goes_on():
    def late(rank):
        labels = f'model_name="m",engine="{rank}",ep_rank="{rank}",peer="1",place="a step"'
        return f"ep_plugin_late_seconds{{{labels}}} 42.5\n"

    view = view_of(
        *(exported(0, at, busy=10, stall=42) + late(0) + exported(1, 10) for at in (10, 12, 14))
    )
    assert "Rank 1 is late: it has held the group up for 42 s, in a step." in shown(view)
    assert [(one.rank, one.seconds) for one in view.held_up_by] == [(1, 42.5)]
    stale = view_of(*(exported(0, at) + exported(1, 10) + late(1) for at in (10, 12, 14)))
    assert stale.held_up_by == []


def test_a_restart_gives_no_negative_rate():
    scrapes = [
        exported(0, 100),
        exported(0, 102),
        exported(0, 104, busy=1),
        exported(0, 106, busy=3),
    ]
    assert view_of(*scrapes[:3]).ranks[0].calls_per_s is None
    assert view_of(*scrapes).ranks[0].calls_per_s == 50


def test_without_dispatch_there_are_only_experts():
    def scrape(at):
        lines = exported(0, at, size=1).splitlines(keepends=True)
        return "".join(line for line in lines if "dispatch" not in line and "combine" not in line)

    view = view_of(scrape(10), scrape(12))
    assert (list(view.ranks[0].phases), view.late_basis) == (["experts"], None)
    assert "dispatch" not in shown(view)


def test_faults_are_named():
    line = 'ep_plugin_nonfinite_outputs_total{model_name="m",engine="1",ep_rank="1"} 7\n'
    view = view_of(straggling(10), straggling(12) + line)
    assert [row.nonfinite_outputs for row in view.ranks] == [0, 7]
    assert "Had non-finite outputs: rank 1." in shown(view)


def test_a_row_fits_eighty_columns():
    last = shown(view_of(straggling(10), straggling(12)), 80).splitlines()[-2]
    assert " ".join(last.split()) == "1 12us/36us 2.0ms/6.0ms 250us/750us 50 100 50% 5% - late"


def test_a_model_name_stays_text():
    name = 'a"b\\n\\\n[/bold][red]:smile:\x1b[2J\r\u2028{},=x'
    view = steady({"model": name}, {"model": name})
    assert view.model == name
    assert shown(view).startswith(r'a"b\n\\n[/bold][red]:smile:\x1b[2J\r\u2028{},=x: 2 rank(s)')


def test_two_groups_are_refused():
    with pytest.raises(InputError, match="Give the hosts of one group"):
        view_of(exported(0, 10, model="a") + exported(0, 10, model="b"))


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("localhost:8000", "http://localhost:8000/metrics"),
        ("localhost:8000/metrics", "http://localhost:8000/metrics"),
        ("https://[::1]:8000/", "https://[::1]:8000/metrics"),
        ("http://localhost/prefix?a=1", "http://localhost/prefix/metrics?a=1"),
    ],
)
def test_addresses(given, url):
    assert metrics_url(given) == url


@pytest.mark.parametrize(
    "given",
    ["", "8000", ":8000", "localhost:x", "localhost:99999", "ftp://a", "a b", "u:p@a", "[a"],
)
def test_what_is_no_address(given):
    with pytest.raises(InputError):
        metrics_url(given)


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (VLLM, "is a vLLM without ep-plugin's metrics"),
        ("# TYPE up gauge\nup 1\n", "none of vLLM or ep-plugin"),
        ("<html>\n\x1b[2J</html>", "does not answer with Prometheus metrics"),
        ("", "does not answer with Prometheus metrics"),
        ('ep_plugin_tokens_total{ep_rank="\x1b', "cannot be read"),
        (exported(0, 1, size=10**12), "no group has 1000000000000 ranks"),
        ('ep_plugin_phase_duration_seconds_count{ep_rank="0"} 1', "the server's version"),
        (503, "HTTP status 503"),
        (b"something else\r\n", "gave no HTTP reply"),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\nep_plugin", "broke off"),
    ],
)
def test_a_wrong_reply_is_one_line(reply, text):
    with serving(lambda _: reply) as address, pytest.raises(RunError, match=text) as error:
        once(address)
    assert str(error.value).isprintable() and address in str(error.value)


def test_a_server_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(RunError, match="--timeout"):
        once(f"127.0.0.1:{mute.getsockname()[1]}", timeout_s=0.1)


def test_a_report_waits_for_a_slow_export_but_not_for_a_silent_rank(monkeypatch):
    with serving(lambda n: exported(0, n) + exported(1, 1 + n // 3)) as address:
        assert [row.state for row in once(address).ranks] == ["active", "active"]
    monkeypatch.setattr(history, "SILENT_AFTER_S", 0.2)
    with serving(lambda n: exported(0, n) + exported(1, 1)) as address:
        assert [row.state for row in once(address).ranks] == ["active", "silent"]


def test_json_of_two_hosts_that_share_a_rank_without_torch():
    script = "import sys; sys.modules['torch'] = None; import ep_plugin.__main__"
    with (
        serving(straggling) as both,
        serving(lambda n: exported(1, n, waits={0: 0.05})) as second,
        started("-c", script, "top", both, f"{second}/metrics", "--json", "--interval=0.1") as top,
    ):
        outcome = finish(top)
    assert outcome.status == 0, outcome.stderr
    view = outcome.document
    assert (view["ok"], view["late_rank"], view["late_share"]) == (True, 1, 0.5)
    assert [(row["rank"], row["load_share"]) for row in view["ranks"]] == [(0, 0.5), (1, 0.5)]


def test_a_pipe_gets_one_table_and_a_host_that_is_down_hides_no_other():
    with socket.socket() as closed, serving(straggling) as address:
        closed.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{closed.getsockname()[1]}"
        outcome = run("top", address, down, "--interval=0.1")
        assert "Connection refused" in run("top", down, "--json").error(status=1)
    assert outcome.status == 1 and down in outcome.messages[0]
    assert outcome.stdout.count("Rank 1 is late") == 1 and "\x1b" not in outcome.stdout


def test_there_is_no_default_url():
    assert "Missing argument" in run("top", "--json").error(status=2)


def test_a_terminal_follows_a_restart():
    def reply(n):
        if n <= 4:
            return straggling(1000 + n) if n <= 2 else 503
        return "".join(exported(r, 2000 + n, busy=n, waits={1 - r: 0.6 * r}) for r in (0, 1))

    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "160"}
    with serving(reply) as address:
        line = [sys.executable, *COMMAND, "top", address, "--interval=0.1"]
        with subprocess.Popen(line, stdout=theirs, stderr=theirs, env=variables) as process:
            try:
                seen = b""
                while b"Rank 0 is late" not in seen:
                    assert select.select([ours], [], [], TIMEOUT_S)[0], seen
                    seen += os.read(ours, 1 << 16)
                    assert process.poll() is None and len(seen) < 1 << 16, seen
                process.send_signal(signal.SIGINT)
                assert process.wait(TIMEOUT_S) == 130
            finally:
                process.kill()
                os.close(ours)
                os.close(theirs)
    assert seen.index(b"Rank 1 is late") < seen.index(b"status 503") < seen.index(b"Rank 0 is late")
