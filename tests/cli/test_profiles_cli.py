"""`ep-plugin profiles list`, `show`, `resolve` and `export`."""

import json
import shlex
import sys

import pytest
import typer
from msgspec.structs import replace
from support import commands
from support.profiles import KEY, SHIPPED, TILES, entry, launches, planned, profile, tiled, write
from support.toolchains import ROOT, run

from ep_plugin.cli import output
from ep_plugin.cli.app import profiles
from ep_plugin.errors import InputError, LoadError
from ep_plugin.runtime.flag import read_options
from ep_plugin.runtime.profiles.files import encode_profile
from ep_plugin.tuning.gpus import Gpu

STUDY = f"--profile {SHIPPED} --gpu MI308X --transport mori --ranks 16 --gpus-per-node 8 --model r1"
SHARED = replace(KEY, gpu="NVIDIA H200", ranks=2, gpus_per_node=1, experts_per_rank=128)
SHARED = replace(SHARED, ranks_per_gpu=2, wire="fp8", capacity=64)
LEFT = {"blocks": None, "rdma_blocks": None, "warps": None}


@pytest.fixture
def say(capsys, monkeypatch):
    """say(line) is what the command printed, parsed under --json."""

    def call(line):
        monkeypatch.setattr(output, "_answered", False)
        typer.main.get_command(profiles)(shlex.split(line), standalone_mode=False)
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in line else text

    return call


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """As the tuner leaves one, for two ranks on one GPU. Its path is relative."""
    monkeypatch.chdir(tmp_path)
    tiles = tiled(256, 2048, "fp8_block", (1, 8, TILES))
    prefill = entry(replace(SHARED, family="ht", capacity=1024), launches(65, 1024, 48))
    write(tmp_path / "it's mine.json", entry(SHARED, launches(1, 8, 24), tiles), prefill)
    return shlex.quote("it's mine.json")


def test_the_commands_need_no_torch():
    code = f"""
import sys
from ep_plugin.cli.app import app
for line in ("list", "show {SHIPPED}", "resolve {STUDY} --capacity 4",
             "export {STUDY} --wire fp8 --family ll --capacity 4"):
    app(["profiles", *line.split()], standalone_mode=False)
print("torch" in sys.modules)
"""
    assert run(sys.executable, "-c", code, cwd=ROOT).split().count("False") == 1


def test_a_bad_file_gets_one_message(tmp_path):
    (tmp_path / "cut.json").write_text('{"format_version": 1, "na')
    message = commands.run("profiles", "show", tmp_path / "cut.json", "--json").error(2)
    assert message.startswith(f"profile {tmp_path}/cut.json is truncated")


def test_list_and_show(say, tuned):
    (shipped,) = say("list --json")["profiles"]
    assert (shipped["name"], shipped["accepted"], shipped["rejected"]) == (SHIPPED, 62, 34)
    assert not shipped["shared_gpu"] and "sharing" not in say("list")
    assert "2 sharing one GPU" in say(f"list {tuned}")
    shown = say(f"show {tuned}")
    assert "2 sharing one GPU" in shown and "24x4/24x4" in shown and "down=32,64,128,4,2,1" in shown
    study = say(f"show {SHIPPED}")
    assert "We have not repeated" in study and study.count("the lookup's") == 34
    assert len(say(f"show --profile {SHIPPED} --json")["entries"]) == 96


def test_resolve_a_hit_a_rejected_point_and_a_miss(say):
    hit, measured, miss = (
        say(f"resolve {STUDY} --wire bf16 --family ll --capacity {n} --json") for n in (4, 64, 60)
    )
    assert (hit["source"], hit["outcome"], hit["num_qp"]) == ("profile", "hit", 1)
    assert hit["dispatch"] == {"blocks": 80, "rdma_blocks": 53, "warps": 4}
    assert hit["combine"] == {"blocks": 64, "rdma_blocks": 42, "warps": 4}
    for left in (measured, miss):
        assert (left["source"], left["num_qp"]) == ("default", None)
        assert left["dispatch"] == left["combine"] == LEFT
    assert measured["outcome"] == "measured" and "rejected" in measured["reason"]
    assert (miss["outcome"], miss["differing"]) == ("miss", ["capacity"])
    assert "capacities on offer: 4, 16, 64, 256, 1024, 4096, 8192, 16384" in miss["reason"]


def test_resolve_follows_the_step_and_the_overrides(say):
    line = f"resolve {STUDY} --capacity 4096 --json"
    prefill, decode = say(line), say(f"{line} --tokens 4")
    assert (prefill["family"], prefill["source"], prefill["num_qp"]) == ("ht", "profile", 8)
    assert (decode["family"], decode["outcome"], decode["dispatch"]) == ("ll", "measured", LEFT)
    assert {family["key"]["wire"] for family in decode["families"]} == {"fp8"}
    assert say(f"{line} --tokens 16 --ll-max-tokens 1024 --require-profile")["num_qp"] == 1
    changed = say(f"""{line} --geometry '{{"num_qp": 2}}'""")
    assert (changed["source"], changed["num_qp"]) == ("override", 2)
    assert changed["dispatch"] == prefill["dispatch"]


def test_a_shared_gpu_matches_only_a_shared_gpu(say, tuned):
    line = f"resolve --profile {tuned} --gpu h200 --ranks 2 --model r1 --capacity 64"
    hit = say(f"{line} --transport peer --gpus-per-node 1 --tokens 8 --json")
    assert (hit["dispatch"]["blocks"], hit["tiles"]) == (24, None)
    assert "run the Hopper kernels" in hit["reason"]
    in_fp16 = f"{line} --ranks-per-gpu 2 --tokens 8 --dtype float16 --json"
    assert "the Hopper kernel does not take this layer" in say(in_fp16)["experts_reason"]
    in_triton = say(f"{in_fp16} --experts plugin")
    assert in_triton["tiles"]["down"]["features"] == 64
    beside = say(f"{line} --ranks-per-gpu 2 --tokens 9 --format fp8 --json")
    assert (hit["source"], beside["source"], beside["outcome"]) == ("profile", "table", "hit")
    text = say(f"{line} --ranks-per-gpu 2")
    assert "1-8 tokens: geometry=24x4/24x4\n  9-16 tokens: geometry=64x8/64x8" in text
    real = say(f"{line} --transport peer --gpus-per-node 8 --json")
    assert (real["source"], real["differing"]) == ("table", ["gpus_per_node", "ranks_per_gpu"])


@pytest.mark.parametrize(
    ("line", "transport", "reason"),
    [
        ("--gpu MI355X --ranks 16", "mori", "on 2 hosts"),
        ("--gpu MI355X --ranks 24", "collective", "256 experts are on 24 ranks"),
        ("--gpu MI355X --ranks 16 --dtype float16", "collective", "no kernels for torch.float16"),
        ("--gpu MI355X --ranks 12", "collective", "[8, 4] ranks"),
        ("--gpu MI355X --ranks 128", "collective", "with 16 hosts"),
        ("--gpu MI355X --ranks 32 --gpus-per-node 32", "collective", "at most 16 ranks"),
        ("--gpu MI250 --ranks 16", "collective", "the device is gfx90a"),
        ("--gpu Z9 --arch gfx950 --ranks 16", "mori", "on 2 hosts"),
        ("--gpu H200 --ranks 8", "peer", "8 ranks on one GPU host"),
        ("--gpu cpu --ranks 2", "collective", "on CPUs"),
        ("--gpu H200 --ranks 1", "local", "nothing is dispatched"),
    ],
)
def test_resolve_takes_the_transport_that_a_load_takes(say, line, transport, reason):
    found = say(f"resolve --model r1 --capacity 512 {line} --json")
    assert found["transport"] == transport and reason in found["transport_reason"]
    assert {family["key"]["transport"] for family in found["families"]} == {transport}


@pytest.mark.parametrize(
    ("line", "transport", "path"),
    [
        ("--gpu H200 --ranks 16", "allgather_reducescatter", "plugin"),
        ("--gpu H200 --ranks 16 --experts engine", "allgather_reducescatter", "engine"),
        ("--gpu H200 --ranks 16 --experts engine --wire bf16", "collective", "plugin"),
        (f"--gpu H200 --ranks 16 --profile {SHIPPED}", "collective", "plugin"),
        ("--gpu MI300X --ranks 1", "local", "engine"),
    ],
)
def test_resolve_knows_what_stays_vllms(say, line, transport, path):
    line = f"resolve --model r1 --capacity 512 {line}"
    found = say(f"{line} --json")
    assert (found["transport"], found["path"]) == (transport, path)
    assert ("path=vLLM" in say(line)) == (path == "engine")


def test_resolve_takes_the_type_from_the_config(say, tmp_path):
    line = f"resolve --model {commands.small_model(tmp_path, torch_dtype='float16')} --gpu H200"
    line += " --ranks 2 --capacity 8 --json"
    assert [say(line)["wire"], say(f"{line} --dtype bfloat16")["wire"]] == ["fp16", "bf16"]


@pytest.mark.parametrize(
    ("gpu", "outcome"),
    [
        ("'AMD Radeon Graphics' --compute-units 80", "hit"),
        ("'AMD Radeon Graphics' --compute-units 256", "miss"),
        ("'' --compute-units 80 --arch gfx942", "hit"),
        ("'AMD Instinct MI308X VF'", "hit"),
        ("'AMD Instinct MI308X, 20 CUs'", "miss"),
        ("'AMD gfx942, 304 CUs'", "miss"),
    ],
)
def test_resolve_knows_a_card_as_a_load_does(say, gpu, outcome):
    assert say(f"resolve {STUDY} --capacity 16 --gpu {gpu} --json")["outcome"] == outcome


def test_escapes_in_a_profile_are_shown_as_text(tmp_path, capsys):
    escape, shown = "\x1b]0;title\x07\x9b2J", r"\x1b]0;title\x07\x9b2J"
    entries = [entry(replace(KEY, gpu=f"a{n}{escape}"), model=f"m{n}{escape}") for n in (1, 2)]
    stored = profile(*entries, measured_by=escape, nic=escape)
    path = tmp_path / "mine.json"
    path.write_bytes(encode_profile(replace(stored, description=f"one\ntwo{escape}")))
    (tmp_path / "field.json").write_text(json.dumps({escape: 1}))
    for line in (
        f"list {path}",
        f"show {path}",
        f"show {tmp_path}/field.json",
        f"export {path}",
        f"export {path} --model r1 --gpu b",
        f"export {path} --model 'm1{escape}'",
        f"resolve --profile {path} --gpu MI300X --ranks 8 --model r1 --capacity 512",
    ):
        try:
            typer.main.get_command(profiles)(shlex.split(line), standalone_mode=False)
        except (InputError, LoadError) as error:
            print(error)
        text = "".join(capsys.readouterr())
        assert text.replace("\n", "").isprintable(), line
        assert shown in text or "--gpu b" in line, line


def test_resolve_without_a_profile_says_what_it_assumed(say):
    line = "resolve --transport peer --ranks 8 --model v2-lite --capacity 64 --json"
    known, unknown = say(f"{line} --gpu MI300X"), say(f"{line} --gpu Z9")
    assert (known["dispatch"]["blocks"], known["outcome"]) == (256, "none")
    assert "assumed" not in known["reason"] and "assumed 80 compute units" in unknown["reason"]
    assert say(f"{line} --gpu Z9 --compute-units 20")["dispatch"]["blocks"] == 16


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"resolve {STUDY} --capacity 512 --require-profile", "has capacity 256, not 512"),
        (f"resolve {STUDY} --capacity 4 --tokens 5", "over --capacity 4"),
        (f"resolve {STUDY} --capacity 4 --format int3", "--format int3 is unknown"),
        (f"resolve {STUDY} --capacity 4 --gpu ' '", "names no GPU"),
        (f"resolve {STUDY} --capacity 4 --transport peer --ranks-per-gpu 1", "on 2 hosts"),
        (f"""resolve {STUDY} --capacity 4 --transport peer --geometry '{{"num_qp": 2}}'""", "mori"),
        (
            f"""resolve {STUDY} --capacity 16 --geometry '{{"combine": {{"blocks": 4}}}}'""",
            "refuse",
        ),
        ("show", "name one profile"),
        (f"export {SHIPPED}", r"Choose one with --model \(r1, v4-flash, v4-pro\), --wire"),
        (f"export {SHIPPED} --model v2-lite", "Use r1, v4-flash, v4-pro"),
        (f"export {SHIPPED} --wire fp8 --capacity 512", "512 with --wire fp8. Use 4, 16, 64"),
        (f"resolve {STUDY} --capacity 4 --gpu H200", "amd-mori needs ROCm"),
        (f"resolve {STUDY} --capacity 4 --arch sm_x", "is no architecture"),
    ],
)
def test_bad_input_is_named(say, line, message):
    with pytest.raises((InputError, LoadError), match=message):
        say(line)


def test_entries_that_were_tuned_together_are_exported_together(say, tuned, tmp_path):
    config = say(f"export {tuned} --json")["config"]
    assert config["max-num-batched-tokens"] == 1024
    assert config["additional-config"]["ep_plugin"] == {
        "profile": str(tmp_path / "it's mine.json"),
        "transport": "peer",
        "wire": "fp8",
        "ll_max_tokens": 64,
    }
    assert say(f"export {tuned} --family ll --json")["config"]["max-num-batched-tokens"] == 64


def test_the_shipped_profile_is_exported_with_no_choice_of_family(say):
    for capacity in (4, 256, 1024, 8192):
        config = say(f"export {STUDY} --wire fp8 --capacity {capacity} --json")["config"]
        assert set(config["additional-config"]["ep_plugin"]) == {"profile", "transport", "wire"}
    config = say(f"export {STUDY} --wire fp8 --capacity 256 --ll-max-tokens 16 --json")["config"]
    assert config["additional-config"]["ep_plugin"]["ll_max_tokens"] == 16


def test_export_carries_the_experts_that_were_asked_for_and_no_others(tmp_path, capsys):
    def export(*flags, **provenance):
        tiles = entry(KEY, tiled(256, 2048, "dense", (1, 8, TILES)))
        path = write(tmp_path / "mine.json", tiles, **provenance)
        typer.main.get_command(profiles)(["export", path, *flags], standalone_mode=False)
        out, notes = capsys.readouterr()
        return '"experts": "plugin"' in out, "tiles go unused" in notes

    assert export(experts="plugin") == export("--experts=plugin") == (True, False)
    assert export() == (False, True)


@pytest.mark.vllm
@pytest.mark.parametrize("style", ["flags", "yaml"])
@pytest.mark.parametrize("shipped", [True, False])
def test_what_is_exported_passes_vllms_parser_and_hits(say, tuned, tmp_path, style, shipped):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    chosen = f"{STUDY} --wire fp8 --capacity 4096" if shipped else tuned
    text = say(f"export {chosen} --require-profile --format {style}")
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    if style == "yaml":
        (tmp_path / "serve.yaml").write_text(text)
        words = parser.load_config_file(str(tmp_path / "serve.yaml"))
    else:
        words = shlex.split(text)
    given = parser.parse_args(words)
    assert given.enable_expert_parallel

    options, size = read_options(given.additional_config), given.data_parallel_size
    gpu = {} if shipped else {"gpu": Gpu("H200", "sm_90", 132), "gpus_per_host": 1}
    per_host = given.data_parallel_size_local or size
    plan = planned(options, given.max_num_batched_tokens, ranks=size, per_host=per_host, **gpu)
    assert options.require_profile
    assert [each.resolved.source for each in plan.launches[-2:]] == ["profile"] * 2
