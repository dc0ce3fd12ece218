"""trials.csv: the gates' inputs, a row per point and trial."""

import csv
import io
import re
import reprlib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import astuple, replace

from ep_plugin.errors import InputError
from ep_plugin.text import printable
from ep_plugin.tools.files import read_text
from ep_plugin.tools.tuner.gates import TRIALS, TrialTimes, impossible_figure, judge


class PointKey(NamedTuple):
    model: str
    wire: str
    family: str
    tokens: int

    def __str__(self) -> str:
        return printable(f"{self.model} {self.wire} {self.family} at {self.tokens} tokens")


_TIMES = TrialTimes.__struct_fields__
COLUMNS = (*PointKey._fields, "trial", *_TIMES)
MAX_BYTES = 2 << 20  # over 3,000 points

_FIX = "Give the trials.csv that `ep-plugin tune` wrote, or a CSV with its columns."
_COLUMN = re.compile(rf"\b(?:{'|'.join(COLUMNS).replace('_', '[ _-]')})\b", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_COUNT = re.compile(r"(\d{1,18})(?:\.00?)?")  # 1.000 may be a thousand
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
# What a spreadsheet would take for a formula, a number or a date, unless an apostrophe is before
# it. A name that starts with an apostrophe gets one too, so that each name reads back.
_NOT_TEXT = re.compile(r"[ '=+\-@\uff1d\uff0b\uff0d\uff20]|[\d.][\d.,:/%eE+-]*$")


def encode_trials(trials: Mapping[PointKey, Sequence[TrialTimes]]) -> bytes:
    """Every time reads back as the same float, so an audit gives the tuner's verdict."""
    text = io.StringIO()
    # Many spreadsheets would start a new cell at a bare semicolon.
    quoted = any(";" in point.model for point in trials)
    writer = csv.writer(
        text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC if quoted else csv.QUOTE_MINIMAL
    )
    writer.writerow(COLUMNS)
    for point, measured in trials.items():
        cells = point._replace(model=_as_text(point.model))
        writer.writerows((*cells, n, *astuple(trial)) for n, trial in enumerate(measured))
    return text.getvalue().encode()


def read_trials(path: Path) -> dict[PointKey, list[TrialTimes]]:
    """Points in the file's order, each with enough trials to be judged, in their numbers' order."""
    lines = list(io.StringIO(read_text(path, MAX_BYTES, _FIX), newline=None))
    rows = list(_rows(path, lines))
    if not rows:
        raise InputError(f"{path} has a header but no trials. {_FIX}")
    decimal_comma = _has_decimal_comma([row.cells[column] for row in rows for column in _TIMES])
    points: dict[PointKey, dict[int, tuple[_CsvRow, TrialTimes]]] = {}
    for row in rows:
        model, wire, family = map(row.text, ("model", "wire", "family"))
        point = PointKey(_from_text(model), wire.lower(), family.lower(), row.whole("tokens"))
        number, seen = row.whole("trial"), points.setdefault(point, {})
        if number in seen:
            raise row.error(
                "trial",
                f"{point} has trial {number} on line {seen[number][0].line} too. Remove one row, "
                "or renumber it if it is a trial of its own.",
            )
        seen[number] = row, row.trial(decimal_comma)
    for point, seen in points.items():
        if len(seen) < TRIALS:
            raise seen[min(seen)][0].error(
                "trial",
                f"{point} has {len(seen)} trial(s), and a verdict needs {TRIALS}. Add the missing "
                "rows, or remove the point.",
            )
        *others, (row, last) = seen.values()
        if row.line == len(lines):
            _check_end(row, lines[-1], last, [trial for _, trial in others])
    return {point: [seen[n][1] for n in sorted(seen)] for point, seen in points.items()}


def _as_text(model: str) -> str:
    model = printable(model)
    return f"'{model}" if _NOT_TEXT.match(model) else model


def _from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _NOT_TEXT.match(cell[1:]) else cell


class _CsvRow(NamedTuple):
    path: Path
    line: int
    cells: dict[str, str]

    def error(self, column: str, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}, column {column}: {message}")

    def text(self, column: str) -> str:
        if not (text := self.cells[column]):
            raise self.error(column, "it is empty. Fill it in, or remove the row.")
        if "\n" in text:
            raise self.error(column, f"{reprlib.repr(text)} has a line break. Is a quote missing?")
        return unicodedata.normalize("NFC", text)

    def whole(self, column: str) -> int:
        if not (match := _COUNT.fullmatch(text := self.text(column))):
            fix = "Write digits only, as in 1024."
            raise self.error(column, f"{reprlib.repr(text)} is not a count. {fix}")
        return int(match[1])

    def trial(self, decimal_comma: bool) -> TrialTimes:
        trial = TrialTimes(*(self.time(column, decimal_comma) for column in _TIMES))
        if found := impossible_figure(trial):
            column, why = found
            raise self.error(column, f"impossible, as {why}. Copy the file again, or fix that.")
        return trial

    def time(self, column: str, decimal_comma: bool) -> float:
        text = self.text(column)
        plain = text.replace("\N{MINUS SIGN}", "-")
        plain = plain.replace(",", ".") if decimal_comma else plain
        if not _NUMBER.fullmatch(plain):
            cause = "is ambiguous" if "," in plain else "is not a finite number"
            fix = "Write microseconds as in 1607.25, with no unit and no thousands separator."
            raise self.error(column, f"{reprlib.repr(text)} {cause}. {fix}")
        return float(plain)


def _check_end(row: _CsvRow, line: str, trial: TrialTimes, others: Sequence[TrialTimes]) -> None:
    """A file with no line break after its last time may have been typed so, or have lost digits.
    That matters only if they could change the verdict."""
    *_, (column, text) = row.cells.items()
    if column in _TIMES and line.endswith(text):
        longer = _CsvRow(row.path, row.line, {column: f"{text}999999999"}).time(column, True)
        whole = replace(trial, **{column: longer})
        if judge([*others, trial]).failed_gates != judge([*others, whole]).failed_gates:
            raise row.error(
                column,
                f"the file may be cut short at {reprlib.repr(text)}, where more digits would "
                "change the verdict. Copy it again or, if it is whole, end it with a line break.",
            )


def _has_decimal_comma(times: Sequence[str]) -> bool:
    """Only where the file proves it: no time has a point, and a comma cannot mark thousands."""
    proved = any("," in time and not _MAYBE_THOUSANDS.fullmatch(time) for time in times)
    return proved and not any("." in time for time in times)


def _rows(path: Path, lines: Sequence[str]) -> Iterator[_CsvRow]:
    # The header is the line that names the most columns. A title may stand above it.
    start = max(range(min(len(lines), 50)), key=lambda n: len({*_COLUMN.findall(lines[n])}))
    # Only between two neighbours of ours, as the title of a user's column may hold a comma.
    between = min(_COLUMN.split(lines[start])[1:-1], key=len, default="")
    try:
        delimiter = csv.Sniffer().sniff(between[:100], ",;\t").delimiter
    except csv.Error:
        raise _no_columns(COLUMNS, f"{path}, line {start + 1}") from None
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        header = [_column_name(cell) for cell in next(reader)]
        _check_header(header, f"{path}, line {start + 1}")
        width, needed = len(header), 1 + max(map(header.index, COLUMNS))
        for cells in reader:
            line, cells = start + reader.line_num, [cell.strip() for cell in cells]
            if not any(cells) or [_column_name(cell) for cell in cells] == header:
                continue  # files that were joined repeat the header
            if any(cells[width:]) or len(cells) < needed:
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cell(s), but the header has {width}. "
                    f"Complete or remove the row, and quote any cell that holds {delimiter!r}."
                )
            yield _CsvRow(path, line, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}. {_FIX}") from None


def _column_name(cell: str) -> str:
    return cell.strip().strip('"\ufeff').strip().lower().replace(" ", "_").replace("-", "_")


def _check_header(header: Sequence[str], where: str) -> None:
    if missing := [column for column in COLUMNS if column not in header]:
        raise _no_columns(missing, where)
    if twice := [column for column in COLUMNS if header.count(column) > 1]:
        raise InputError(f"{where}: the header has column {twice[0]} twice. Remove or rename one.")


def _no_columns(missing: Sequence[str], where: str) -> InputError:
    return InputError(f"{where}: the header has no column {', '.join(missing)}. {_FIX}")
