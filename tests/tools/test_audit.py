"""The four gates, the CSV of trials, and `ep-plugin profiles audit`."""

import csv
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.commands import finish, run, started

from ep_plugin.errors import InputError
from ep_plugin.tools.tuner.evidence import RunPair, TrialRuns
from ep_plugin.tools.tuner.gates import TrialTimes, impossible_figure, judge
from ep_plugin.tools.tuner.trials import MAX_BYTES, PointKey, encode_trials, read_trials

GOOD = TrialTimes(200.0, 160.5, 230.0, 190.0, -40.0, 210.0, 300.3, 250.0)
SHORT = TrialTimes(20.0, 15.0, 23.0, 19.0, -5.0, 21.0, 30.0, 25.0)  # its margin is 1.5 us, not 2%
POINT = PointKey("r1", "fp8", "ll", 64)
TRIALS = {POINT: [replace(GOOD, reference_total_us=us) for us in (200.0, 201.0, 199.0)]}
TEXT = encode_trials(TRIALS).decode()
HEADER, *ROWS = TEXT.splitlines()


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "trials.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_trials(tmp_path / "trials.csv")

    return read


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize(
    ("base", "gate", "column", "passes", "fails"),
    [
        (GOOD, "paired", "paired_median_delta_us", -4.201, -4.2),
        (SHORT, "paired", "paired_median_delta_us", -1.501, -1.5),
        (GOOD, "worst", "paired_candidate_worst_us", 321.3, 321.301),
        (GOOD, "mean", "candidate_total_us", 195.999, 196.0),
        (SHORT, "mean", "candidate_total_us", 18.499, 18.5),
        (GOOD, "tail", "candidate_rank_max_p95_us", 253.0, 253.001),
    ],
)
def test_each_gate_alone_at_its_boundary_in_one_trial(base, gate, column, passes, fails, which):
    def verdict(us):
        found = judge([replace(base, **{column: us}) if n == which else base for n in range(3)])
        return found.accepted, found.failed_gates

    assert verdict(passes) == (True, ())
    assert verdict(fails) == (False, (gate,))


def test_a_boundary_is_decimal():
    trial = replace(SHORT, paired_reference_worst_us=30.0, paired_candidate_worst_us=32.1)
    assert trial.paired_candidate_worst_us - 30.0 > 0.1 * 21.0  # in binary
    assert judge([trial] * 3).accepted


def test_the_mean_and_the_gain_go_by_medians():
    def trials(*pairs):
        return [replace(GOOD, reference_total_us=r, candidate_total_us=c) for r, c in pairs]

    verdict = judge(trials((100, 150), (200, 140), (900, 190)))
    assert (verdict.accepted, verdict.gain_percent) == (True, 25)
    assert judge(trials((200, 150), (200, 150), (900, 300))).failed_gates == ("mean",)


def test_no_verdict_on_two_trials_and_none_for_no_gain():
    with pytest.raises(ValueError, match="needs 3 trials, not 2"):
        judge([GOOD, GOOD])
    same = TrialTimes(200, 200, 230, 230, 0, 200, 300, 300)
    assert judge([same] * 3).failed_gates == ("paired", "mean")
    assert judge([GOOD] * 3 + [same]).failed_gates == ("paired", "mean")


def test_the_columns():
    assert HEADER == (
        "model,wire,family,tokens,trial,reference_total_us,candidate_total_us,"
        "reference_rank_max_p95_us,candidate_rank_max_p95_us,paired_median_delta_us,"
        "paired_reference_median_us,paired_reference_worst_us,paired_candidate_worst_us"
    )
    assert ROWS[1] == "r1,fp8,ll,64,1,201.0,160.5,230.0,190.0,-40.0,210.0,300.3,250.0"


def _exactly(count, each):
    return st.lists(each, min_size=count, max_size=count)


_RUN = _exactly(2, _exactly(2, st.floats(0.01, 1e7)))
_PAIR = st.builds(RunPair, st.just("reference"), _RUN, _RUN)
MEASURED = st.builds(TrialRuns, st.just(1), _exactly(5, _PAIR), _PAIR).map(TrialRuns.trial)


@settings(max_examples=25, deadline=None)
@given(st.lists(MEASURED, min_size=3, max_size=4))
def test_whatever_is_measured_is_possible_and_every_bit_reads_back(tmp_path_factory, measured):
    trials = {PointKey('/models/a, "b"; é', "bf16", "ht", 1): measured} | TRIALS
    path = tmp_path_factory.mktemp("trials") / "trials.csv"
    path.write_bytes(encode_trials(trials))
    assert read_trials(path) == trials


@pytest.mark.parametrize(
    ("model", "cell"),
    [
        *[(name, f"'{name}") for name in ("=1+1", "+1", "-v3", "@SUM(A1)", " =1", "\uff1d1+1")],
        *[(name, f"'{name}") for name in ("'=1", "'v3", "0324", "1e5", "2025-03-24", "3.1")],
        *[(name, name) for name in ("r1", "8x7b", "a=1", "a;=1+1", "模型")],
    ],
)
def test_a_models_name_is_text_in_a_spreadsheet_and_reads_back(read, model, cell):
    trials = {POINT._replace(model=model): TRIALS[POINT]}
    lines = encode_trials(trials).decode().splitlines()
    assert [row[0] for row in csv.reader(lines[1:])] == [cell] * 3
    assert all(len(row) == 1 for row in csv.reader(lines, delimiter=";"))
    assert read("\n".join(lines)) == trials
    assert read(TEXT.replace("r1", '"=1+1"')).keys() == {POINT._replace(model="=1+1")}  # as saved


def test_an_accent_may_be_a_character_of_its_own(read):
    text = TEXT.replace("r1", "e\u0301", 1).replace("r1", "\xe9")
    assert read(text) == {POINT._replace(model="\xe9"): TRIALS[POINT]}


def test_control_characters_in_a_models_name_are_spelled_out(read):
    trials = {POINT._replace(model="\t=a\n\x1b[2J\udcff"): TRIALS[POINT]}
    assert [point.model for point in read(encode_trials(trials))] == [r"\t=a\n\x1b[2J\udcff"]


@pytest.mark.parametrize("worst_us", [321.301, 330.0, 2500.0, 25000.0])
def test_no_cut_turns_a_rejection_into_an_acceptance(read, worst_us):
    whole = encode_trials({POINT: [GOOD, GOOD, replace(GOOD, paired_candidate_worst_us=worst_us)]})
    for size in range(len(whole) + 1):
        try:
            trials = read(whole[:size])
        except InputError:
            assert size < len(whole) - 1
        else:
            assert judge(trials[POINT]).failed_gates == ("worst",)


def test_rounded_figures_and_a_mean_over_the_p95_are_possible():
    assert impossible_figure(TrialTimes(20, 15, 20, 15, -4, 21, 20, 16)) is None
    assert impossible_figure(replace(GOOD, candidate_rank_max_p95_us=100.0)) is None


def test_a_file_past_the_limit_is_not_read(tmp_path, read):
    with (path := tmp_path / "zeros.csv").open("wb") as file:
        file.truncate(4 << 30)
    for endless in (path, type(path)("/dev/zero")):
        with pytest.raises(InputError, match="too large, at over 2 MB"):
            read_trials(endless)
    assert read(TEXT.ljust(MAX_BYTES, " ").replace(" " * 1000, " " * 999 + "\n")) == TRIALS


FORMS = {
    "bom-crlf": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "blank-rows": "\n" + TEXT.replace("\n", "\n\n,,,\n"),
    "semicolons": TEXT.replace(",", ";"),
    "own-column-with-a-comma": re.sub(r"(?m)^([^;]+);", r"\1;a, b;", TEXT.replace(",", ";")),
    "decimal-commas": TEXT.replace(",", ";").replace(".", ","),
    "tabs": TEXT.replace(",", "\t"),
    "spaces": TEXT.replace(",", " , "),
    "title": "Trials, second run\n" + TEXT,
    "capitals": TEXT.replace("fp8", "FP8").replace("tokens", "Tokens"),
    "own-column": "".join(f"{line.replace(',', ';')};Notes, if any\n" for line in [HEADER, *ROWS]),
    "quoted": "".join('"' + line.replace(",", '";"') + '"\n' for line in [HEADER, *ROWS]),
    "joined": "\n".join([HEADER, ROWS[2], HEADER, ROWS[0], ROWS[1]]),
    "columns": "\n".join(",".join(["x", *line.split(",")[::-1]]) for line in [HEADER, *ROWS]),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_that_spreadsheets_save(read, form):
    assert read(FORMS[form]) == TRIALS


def _second_row(old, new):
    return "\n".join([HEADER, ROWS[0], ROWS[1].replace(old, new), ROWS[2]])


_TOTAL = "line 3, column candidate_total_us: "
FAULTS = [
    ("", "is empty"),
    (HEADER, "a header but no trials"),
    (TEXT.encode("utf-16"), "not UTF-8"),
    ("\n".join(ROWS), "line 1: the header has no column model, wire"),
    (TEXT.replace("family", "kind"), "line 1: the header has no column family. Give"),
    (TEXT.replace("model", "model,model"), "column model twice"),
    ("\n".join([HEADER, *ROWS[:2]]), "line 2, column trial: r1 fp8 ll at 64 tokens has 2 trial"),
    (TEXT + ROWS[1], "line 5, column trial: r1 fp8 ll at 64 tokens has trial 1 on line 3 too"),
    (TEXT[:-15], "line 4: 11 cell(s), but the header has 13"),
    (_second_row("160.5", "160,5"), "line 3: 14 cell(s)"),
    (_second_row("160.5", ""), _TOTAL + "it is empty"),
    *[
        (_second_row("160.5", text), f"{_TOTAL}impossible, as it must be from 0.001 to 1e+11 us")
        for text in ("0", "-160.5", "1e-300", "1e308", "1e999", "9" * 30_000)
    ],
    (TEXT[:-4], "line 4, column paired_candidate_worst_us: impossible, as the worst round, 25 us"),
    (_second_row("300.3", "200"), "reference_worst_us: impossible, as the worst round, 200 us"),
    (_second_row("-40.0", "-210"), "delta_us: impossible, as a run of 210 us cannot gain all"),
    (TEXT[:-3], "line 4, column paired_candidate_worst_us: the file may be cut short at '250'"),
    (_second_row("160.5", "9" * 130_000 + "x"), _TOTAL + "'999999999999...999999999999x' is not"),
    *[
        (_second_row("160.5", text), f"{_TOTAL}'{text}' is not a finite number")
        for text in ("nan", "inf", "1_60", "160 us")
    ],
    (_second_row("-40.0", "-inf"), "column paired_median_delta_us: '-inf' is not a finite"),
    (_second_row("160.5", '"160,5"'), _TOTAL + "'160,5' is ambiguous"),
    (re.sub(r"\.\d", ",125", FORMS["semicolons"]), "'200,125' is ambiguous"),
    (_second_row(",64,", ",1.000,"), "line 3, column tokens: '1.000' is not a count"),
    (_second_row("r1", '"r\n1"'), "column model: 'r\\n1' has a line break"),
    (_second_row("r1", "r" * 200_000), "line 3: field larger"),
]


@pytest.mark.parametrize(("text", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named(read, text, message):
    with pytest.raises(InputError, match=rf"trials\.csv.*{re.escape(message)}"):
        read(text)


def test_the_command_without_torch(tmp_path):
    slow_tail = replace(GOOD, candidate_rank_max_p95_us=400.0)
    trials = {POINT._replace(tokens=512): [GOOD, slow_tail, GOOD]}
    for tokens, us in {4: 180.0, 16: 100.0, 64: 150.0}.items():
        trials[POINT._replace(tokens=tokens)] = [replace(GOOD, candidate_total_us=us)] * 3
    (path := tmp_path / "trials.csv").write_bytes(encode_trials(trials))

    def audit(*args):
        script = "import sys; sys.modules['torch'] = None; import ep_plugin.__main__"
        with started("-c", script, "profiles", "audit", path, *args) as process:
            outcome = finish(process)
        assert outcome.status == 0, outcome.stderr
        return outcome

    report = audit("--json").document
    assert (report["proposed"], report["accepted"]) == (4, 3)
    gains = [report[f"{name}_gain_percent"] for name in ("min", "median", "max")]
    assert gains == pytest.approx([10, 25, 50])
    last = report["points"][-1]
    assert [last[name] for name in PointKey._fields] == ["r1", "fp8", "ll", 512]
    assert (last["accepted"], last["failed_gates"]) == (False, ["tail"])
    assert math.isclose(last["gain_percent"], 19.75)
    *_, row, summary = audit().stdout.splitlines()
    assert "failed tail" in row and summary == "accepted 3 of 4, gains 10.0-50.0%, median 25.0%"

    path.write_bytes(encode_trials({POINT: [slow_tail] * 3}))
    assert audit("--json").document["median_gain_percent"] is None


def test_what_a_terminal_would_act_on_is_shown_as_text(tmp_path):
    name, spelled = "\x1b]0;x\x07\x9b2J\x7f\u202e[red]:smile:", r"\x1b]0;x\x07\x9b2J\x7f\u202e"
    (path := tmp_path / "trials.csv").write_text(TEXT.replace("r1", name))
    table, report = run("profiles", "audit", path), run("profiles", "audit", path, "--json")
    assert f"{spelled}[red]:smile:" in table.stdout
    assert report.document["points"][0]["model"] == name
    missing = run("profiles", "audit", tmp_path / f"{name}\udcff", "--json")
    assert missing.status == 2 and spelled in missing.stderr
    assert "cannot be read" in missing.document["error"]
    for outcome in (table, report, missing):
        assert (outcome.stdout + outcome.stderr).replace("\n", "").isprintable()
