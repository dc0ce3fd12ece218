"""`ep-plugin doctor`: here as it is, in broken environments, and on made-up GPUs."""

import os
import select
import signal
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import astuple
from support.commands import COMMAND, finish, run, small_model, started

from ep_plugin.cli.doctor import doctor
from ep_plugin.ops import extension
from ep_plugin.tools.doctor import gpus, runner, software
from ep_plugin.tools.doctor.checks import CHECKS
from ep_plugin.tools.doctor.findings import Check, DoctorRequest, Facts, GpuInfo
from ep_plugin.tools.doctor.gpus import coverage
from ep_plugin.tools.workloads.models import PRESETS, find_model
from ep_plugin.transports.mori import library, spec

GIB = 1 << 30
H200, MI300X = ("NVIDIA H200", "sm_90", 132, 140 * GIB), ("AMD MI300X", "gfx942", 304, 192 * GIB)


def request(
    model="r1", ranks=None, hosts=1, capacity=8192, wire="auto", allow_untested=False, dtype="auto"
):
    layer = find_model(str(model), dtype)
    return DoctorRequest(layer, ranks, hosts, capacity, wire, allow_untested)


def host(*kinds):
    toolkit = "hip" if MI300X in kinds else "cuda"
    return Facts({toolkit: "7.1"}, [GpuInfo(index, *kind) for index, kind in enumerate(kinds)])


def findings(name, facts, **given):
    (check,) = (check for check in CHECKS if check.name == name)
    found = list(runner._findings(check, request(**given), facts))
    assert all(bool(finding.fix) == (finding.status != "ok") for finding in found)
    return found


def finding(name, facts, **given):
    (only,) = findings(name, facts, **given)
    return only


def by_check(outcome):
    assert "Traceback" not in outcome.stderr
    return {finding["check"]: finding for finding in outcome.document["findings"]}


def built(monkeypatch, backend, architectures):
    module = SimpleNamespace(BACKEND=backend, RUNTIME_MAJOR=7, ARCHITECTURES=architectures)
    module.wgmma_experts = None
    monkeypatch.setattr(extension, "_module", module)


@pytest.mark.vllm
def test_this_environment_can_serve():
    outcome = run("doctor", "--model=r1", "--ranks=8", "--json")
    assert outcome.status == 0, outcome.stderr
    report = outcome.document
    assert report["ok"] is True and by_check(outcome)["vLLM seam"]["status"] == "ok"
    assert report["versions"]["torch"] == torch.__version__
    assert metadata.version("vllm").startswith(report["versions"]["vllm"])
    # A row has its ids and weights, 56 scales, FP8 codes and a BF16 result.
    assert report["buffers"]["bytes"] == 4096 + 8 * 8192 * (2 * 8 * 4 + 56 * 4 + 3 * 7168)


def test_without_torch_the_rest_is_still_checked():
    script = "import sys; sys.modules.update(torch=None, triton=None); import ep_plugin.__main__"
    with started("-c", script, "doctor", VLLM_PLUGINS="other") as process:
        outcome = finish(process)
    assert outcome.status == 1
    assert outcome.stderr == "ep-plugin: fix torch, entry point before serving with the plugin.\n"
    words = " ".join(outcome.stdout.split())
    assert "failed torch not installed fix: Install torch 2.11" in words
    assert "skipped vLLM seam needs torch" in words
    assert "fix: Unset it, or set VLLM_PLUGINS=other,ep_plugin." in words


def test_a_torch_that_crashes(tmp_path):
    crash = "import os; print('bad \\x1b[2Jdriver', flush=True); os.kill(os.getpid(), 9)"
    (tmp_path / "torch.py").write_text(crash)
    (tmp_path / "triton.py").write_text("raise OSError('libtriton.so:\\nno such file')")
    outcome = run("doctor", "--json", PYTHONPATH=str(tmp_path))
    assert "fix torch, triton before" in outcome.error(status=1)
    found = by_check(outcome)
    assert found["torch"]["text"] == "the check crashed (Killed): bad \x1b[2Jdriver"
    assert found["triton"]["text"] == "OSError: libtriton.so: no such file"
    assert found["entry point"]["status"] == "ok" and "\x1b" not in outcome.stderr


def test_a_check_that_hangs_is_ended_and_what_it_found_is_kept():
    def hangs(check, _, facts):
        facts.versions["pid"] = str(os.getpid())
        yield check.ok("so far")
        signal.pause()

    def later(check, _, facts):
        yield check.ok(facts.versions["pid"])

    checks = [Check("a", hangs, "Reboot."), Check("b", later, "", ("a",)), Check("c", later, "")]
    _, hung, skipped, last = runner.CheckRunner(request(), timeout_s=2).run(checks)
    assert (hung.status, hung.text) == ("failed", "the check hung for 2 s")
    assert (skipped.status, last.status) == ("skipped", "ok")
    with pytest.raises(ProcessLookupError):
        os.kill(int(last.text), 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_hung_check_behind(tmp_path, number):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "torch.py").write_text(f"import signal; f = open('{pipe}', 'w'); signal.pause()")
    with started(*COMMAND, "doctor", PYTHONPATH=str(tmp_path)) as process, pipe.open() as held:
        process.send_signal(number)
        assert select.select([held], [], [], 20)[0]  # the check's end closes the pipe
        assert finish(process).status == (130 if number == signal.SIGINT else -number)


def test_what_a_hung_check_started_ends_with_it():
    ours, theirs = os.pipe()

    def hangs(check, *_):
        subprocess.Popen(["sleep", "60"], pass_fds=[theirs])
        yield check.ok("started")
        signal.pause()

    found = list(runner.CheckRunner(request(), timeout_s=2).run([Check("a", hangs, "")]))
    os.close(theirs)
    with os.fdopen(ours) as held:
        assert [one.status for one in found] == ["ok", "failed"]
        assert select.select([held], [], [], 20)[0]


def test_bad_input():
    assert "Count all ranks" in run("doctor", "--json", "--ranks=1", "--hosts=2").error(status=2)


@pytest.mark.parametrize(
    ("arch", "record", "expected"),
    [
        ("gfx942", "gfx90a gfx942:xnack-", "native"),
        ("gfx950", "gfx90a gfx942", "none"),
        ("gfx950", "gfx9-4-generic", "unknown"),
        ("sm_89", "80-real 90-real", "native"),
        ("sm_80", "86-real 90", "none"),
        ("sm_90", "80-real 120-virtual", "none"),
        ("sm_90", "80", "ptx"),
        ("sm_120", "100-real 120-virtual", "ptx"),
        ("sm_103", "100-real", "native"),
    ],
)
def test_which_gpus_a_build_covers(arch, record, expected):
    assert coverage(arch, record.split()) == expected


@pytest.mark.parametrize(
    ("gpu", "backend", "record", "status", "fix"),
    [
        (MI300X, "hip", "gfx942 gfx950", "ok", ""),
        (MI300X, "hip", "gfx950", "failed", "PYTORCH_ROCM_ARCH='gfx942'"),
        (H200, "cuda", "80-real", "failed", "TORCH_CUDA_ARCH_LIST='9.0'"),
        (H200, "cuda", "80", "warning", "TORCH_CUDA_ARCH_LIST='9.0'"),
    ],
)
def test_the_extension_against_the_gpus(monkeypatch, gpu, backend, record, status, fix):
    built(monkeypatch, backend, record)
    found = finding("extension", host(gpu, gpu))
    assert found.status == status and record in found.text and fix in (found.fix or "")


def test_a_build_without_the_hopper_kernels_is_named(monkeypatch):
    built(monkeypatch, "cuda", "90-real")
    assert finding("extension", host(H200)).status == "ok"
    del extension._module.wgmma_experts
    found = finding("extension", host(H200))
    assert found.status == "warning" and "Hopper" in found.text and "CUDA 12.3" in found.fix


def test_a_missing_extension_stops_only_a_gpu(monkeypatch):
    monkeypatch.setattr(extension, "_module", None)
    monkeypatch.setattr(extension, "import_module", lambda _: __import__("no_such_extension"))
    found = finding("extension", host(H200))
    assert found.status == "failed" and "has none" in found.text and "pip install" in found.fix
    assert finding("extension", host()).status == "warning"
    assert finding("extension", Facts()).status == "ok"


def test_gpus_are_grouped_by_what_went_wrong(monkeypatch):
    problems = ["", "no kernel image is available", "", "CUDA error: out of memory"]
    monkeypatch.setattr(gpus, "_try_kernels", lambda gpu: problems[gpu.index])
    found = [(f.status, f.text.partition(":")[0]) for f in findings("kernels", host(*[H200] * 4))]
    assert found == [("ok", "GPU 0, 2"), ("failed", "GPU 1"), ("warning", "GPU 3")]


def test_a_hidden_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "9")
    found = finding("GPUs", Facts())
    assert found.status == "warning" and "HIP_VISIBLE_DEVICES=9" in found.fix


def test_a_host_without_a_gpu_is_warned_of(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(gpus, "DRIVERS", {})
    assert finding("GPUs", Facts()).status == "warning"


def test_a_warning_is_not_summed_up_as_nothing(monkeypatch, capsys):
    warns = Check("GPUs", lambda check, *_: iter([check.warning("none", "Add one.")]), "")
    monkeypatch.setattr("ep_plugin.tools.doctor.checks.CHECKS", [warns])
    doctor()
    assert capsys.readouterr().out.endswith("warning: before serving, see GPUs above\n")


def test_the_plan_is_that_of_a_load_here(monkeypatch):
    def plan(facts, **given):
        finding("plan", facts, **given)
        return astuple(facts.plan)

    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    assert plan(host(H200, H200)) == ("peer", "fp8", "plugin", "plugin")
    assert plan(host(MI300X, MI300X)) == ("peer", "bf16", "measured", "plugin")
    assert plan(host(*[MI300X] * 8), hosts=3) == ("collective", "bf16", "measured", "plugin")
    assert plan(host(H200), ranks=1) == ("local", "bf16", "plugin", "plugin")
    assert plan(host(MI300X), ranks=1) == ("local", "bf16", "measured", "engine")
    assert plan(host(H200), hosts=2) == ("allgather_reducescatter", "bf16", "plugin", "plugin")
    assert plan(host(H200), hosts=2, wire="fp8") == ("collective", "fp8", "plugin", "plugin")
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: False)
    finding("peer access", apart := host(H200, H200))
    assert plan(apart) == ("collective", "fp8", "plugin", "plugin")


def test_no_peer_access_is_slow_but_serves(monkeypatch):
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: 2 not in (a, b))
    assert finding("peer access", host(H200, H200)).status == "ok"
    found = finding("peer access", host(H200, H200, H200))
    assert found.status == "warning" and "GPU 0 cannot reach GPU 2 (4 of 6" in found.text


def test_mori_matters_on_several_rocm_hosts(monkeypatch, tmp_path):
    monkeypatch.setattr(spec, "RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(library, "MoriApi", lambda: SimpleNamespace(wave=64))
    node = host(*[MI300X] * 8)
    assert finding("MORI", node).status == finding("MORI", host(H200), hosts=2).status == "ok"
    assert "no RDMA device" in finding("MORI", node, hosts=2).fix

    (tmp_path / "uverbs0").touch()
    for version, given, status in [
        (None, {}, "warning"),
        ("9.9", {}, "warning"),
        ("9.9", {"allow_untested": True}, "ok"),
        (library.CHECKED_VERSION, {}, "ok"),
        (library.CHECKED_VERSION, {"ranks": 14}, "warning"),  # 256 experts do not divide
    ]:
        monkeypatch.setattr(library, "version", lambda version=version: version)
        assert finding("MORI", node, hosts=2, **given).status == status, (version, given)


def test_fp8_weights_go_to_vllms_experts_on_a_gpu_without_fp8(tmp_path):
    a100 = ("NVIDIA A100", "sm_80", 108, 80 * GIB)
    folder = small_model(tmp_path, quantization_config={"quant_method": "fp8"})
    assert finding("model", host(a100), model=folder).status == "warning"
    assert finding("model", host(a100), model="r1").status == "warning"
    assert finding("model", host(MI300X), model=folder).status == "ok"
    assert finding("model", host(H200), model=folder).status == "ok"


@pytest.mark.parametrize(
    ("given", "status", "exact"),
    [
        ({}, "ok", True),
        ({"capacity": 1 << 16}, "warning", True),
        ({"capacity": 1 << 16, "memory": 8 * GIB}, "failed", True),
        ({"hosts": 2}, "ok", False),
    ],
)
def test_buffers_against_the_gpus_memory(given, status, exact):
    given = dict(given)
    facts = host(*[(*H200[:3], given.pop("memory", 80 * GIB))] * 8)
    assert finding("buffers", facts, wire="bf16", **given).status == status
    rows = 8 * given.get("hosts", 1) * given.get("capacity", 8192)
    assert facts.buffers.bytes == pytest.approx(4 * rows * PRESETS["r1"].hidden, rel=0.01)
    assert facts.buffers.exact == exact


def test_a_wire_that_the_model_cannot_have(tmp_path):
    found = finding("plan", Facts(), model=small_model(tmp_path, hidden_size=72), wire="fp8")
    assert (found.status, found.fix) == ("failed", 'Use "auto".')


def test_the_fix_of_a_refused_plan_names_vllms_flag():
    found = finding("plan", Facts(), dtype="float16", wire="bf16")
    assert (found.status, found.fix) == ("failed", 'Use "auto", or --dtype bfloat16.')


@pytest.mark.parametrize(
    ("allowed", "status"), [("a,ep_plugin", "ok"), ("", "failed"), ("a, ep_plugin", "failed")]
)
def test_vllm_plugins_is_read_as_vllm_reads_it(monkeypatch, allowed, status):
    monkeypatch.setenv("VLLM_PLUGINS", allowed)
    monkeypatch.setattr(software.metadata, "entry_points", lambda **_: [])
    assert "no ep_plugin in vllm.general_plugins" in finding("entry point", Facts()).text
    entry = SimpleNamespace(value=software.ENTRY_POINT)
    monkeypatch.setattr(software.metadata, "entry_points", lambda **_: [entry])
    assert finding("entry point", Facts()).status == status


def test_a_missing_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    found = finding("vLLM", Facts())
    assert (found.status, found.text) == ("failed", "not installed")


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("version", "status"),
    [
        ("0.35.1+rocm710", "ok"),
        ("0.99.0", "warning"),
        ("0.1.dev1", "warning"),
        ("0.34.0", "failed"),
    ],
)
def test_vllms_version_is_judged_as_a_load_judges_it(monkeypatch, version, status):
    monkeypatch.setattr("vllm.__version__", version)
    assert finding("vLLM", Facts()).status == status


def test_another_vllm_with_no_device(tmp_path):
    (tmp_path / "vllm").mkdir()
    for name, text in {
        "__init__": "__version__ = '0.4.0'",
        "platforms": "class current_platform: device_type = ''",
        "plugins": "from ep_plugin.engines.vllm import register\nDEFAULT_PLUGINS_GROUP = ''\n"
        "load_plugins_by_group = lambda _: {'ep_plugin': register}",
    }.items():
        (tmp_path / "vllm" / f"{name}.py").write_text(text)

    def swap(check, *_):  # in the child only
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
            del sys.modules[name]
        sys.path.insert(0, str(tmp_path))
        yield check.ok("")

    def run_checks(**given):
        checks = [Check("swap", swap, ""), *(c for c in CHECKS if c.name.startswith("vLLM"))]
        return list(runner.CheckRunner(request(**given), 120).run(checks))[1:]

    assert [found.status for found in run_checks()] == ["failed", "skipped", "skipped"]
    version, device, interface = run_checks(allow_untested=True)
    assert (version.status, device.status, interface.status) == ("warning", "failed", "failed")
    assert "has changed the interface" in interface.text and interface.fix.startswith(
        "Install vLLM 0.35"
    )


@pytest.mark.gpu
def test_on_a_real_gpu():
    outcome = run("doctor", "--json")
    report, found = outcome.document, by_check(outcome)
    for check in ("GPUs", "triton", "extension", "kernels", "experts", "buffers"):
        assert found[check]["status"] == "ok", found[check]
    assert len(report["gpus"]) == torch.cuda.device_count()
    for gpu in report["gpus"]:
        assert gpu["runs_kernels"] is True
        assert coverage(gpu["arch"], report["extension"]["architectures"]) == "native"
