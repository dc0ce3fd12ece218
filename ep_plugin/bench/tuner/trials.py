"""trials.csv: the gates' inputs, a row per point and trial."""

import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import astuple

from ep_plugin.bench.errors import InputError
from ep_plugin.bench.tuner.gates import TRIALS, Trial


class Point(NamedTuple):
    model: str
    wire: str
    family: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.model} {self.wire} {self.family} at {self.tokens} tokens"


_TIMES = Trial.__struct_fields__
COLUMNS = (*Point._fields, "trial", *_TIMES)

_SIGNED = "paired_median_delta_us"
_MEND = "Give the trials.csv that `ep-plugin tune` wrote, or a CSV with its columns."
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_COUNT = re.compile(r"(\d{1,18})(?:\.00?)?")  # 1.000 may be a thousand
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")


def encode_trials(trials: Mapping[Point, Sequence[Trial]]) -> bytes:
    """Every time reads back as the same float, so an audit gives the tuner's verdict."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for point, measured in trials.items():
        writer.writerows((*point, n, *astuple(trial)) for n, trial in enumerate(measured))
    return text.getvalue().encode()


def read_trials(path: Path) -> dict[Point, list[Trial]]:
    """Points in the file's order, each with enough trials to be judged, in their numbers' order."""
    rows = list(_rows(path))
    if not rows:
        raise InputError(f"{path} has a header but no trials. {_MEND}")
    decimal_comma = _has_decimal_comma([row.cells[column] for row in rows for column in _TIMES])
    points: dict[Point, dict[int, tuple[_Row, Trial]]] = {}
    for row in rows:
        model, wire, family = map(row.text, ("model", "wire", "family"))
        point = Point(model, wire.lower(), family.lower(), row.whole("tokens"))
        number, seen = row.whole("trial"), points.setdefault(point, {})
        if number in seen:
            raise row.error(
                "trial",
                f"{point} has trial {number} on line {seen[number][0].line} too. Remove one row, "
                "or renumber it if it is a trial of its own.",
            )
        seen[number] = row, Trial(*(row.time(column, decimal_comma) for column in _TIMES))
    for point, seen in points.items():
        if len(seen) < TRIALS:
            raise seen[min(seen)][0].error(
                "trial",
                f"{point} has {len(seen)} trial(s), and a verdict needs {TRIALS}. Add the missing "
                "rows, or remove the point.",
            )
    return {point: [seen[n][1] for n in sorted(seen)] for point, seen in points.items()}


class _Row(NamedTuple):
    path: Path
    line: int
    cells: dict[str, str]

    def error(self, column: str, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}, column {column}: {message}")

    def text(self, column: str) -> str:
        if not (text := self.cells[column]):
            raise self.error(column, "it is empty. Fill it in, or remove the row.")
        if min(text) < " ":
            raise self.error(column, f"{text!r} holds a control character. Type it again.")
        return text

    def whole(self, column: str) -> int:
        if not (match := _COUNT.fullmatch(text := self.text(column))):
            raise self.error(column, f"{text!r} is not a count. Write digits only, as in 1024.")
        return int(match[1])

    def time(self, column: str, decimal_comma: bool) -> float:
        text = self.text(column)
        plain = text.replace("\N{MINUS SIGN}", "-")
        plain = plain.replace(",", ".") if decimal_comma else plain
        if not _NUMBER.fullmatch(plain) or not math.isfinite(us := float(plain)):
            cause = "is ambiguous" if "," in plain else "is not a finite number"
            mend = "Write microseconds as in 1607.25, with no unit and no thousands separator."
            raise self.error(column, f"{text!r} {cause}. {mend}")
        if us <= 0 and column != _SIGNED:
            raise self.error(column, f"a time must be above zero, not {text}. Measure it again.")
        return us


def _has_decimal_comma(times: Sequence[str]) -> bool:
    """Only where the file proves it: no time has a point, and a comma cannot mark thousands."""
    proved = any("," in time and not _MAYBE_THOUSANDS.fullmatch(time) for time in times)
    return proved and not any("." in time for time in times)


def _rows(path: Path) -> Iterator[_Row]:
    lines = _read_lines(path)
    start, delimiter = _find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        header = [_column_name(cell) for cell in next(reader)]
        _check_header(header, f"{path}, line {start + 1}")
        width = len(header)
        for cells in reader:
            line, cells = start + reader.line_num, [cell.strip() for cell in cells]
            if not any(cells) or [_column_name(cell) for cell in cells] == header:
                continue  # files that were joined repeat the header
            if any(cells[width:]) or set(header[len(cells) :]) & set(COLUMNS):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cell(s), but the header has {width}. "
                    f"Complete or remove the row, and quote any cell that holds {delimiter!r}."
                )
            yield _Row(path, line, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}. {_MEND}") from None


def _read_lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = list(file)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). {_MEND}") from None
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty. {_MEND}")
    return lines


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known columns. A title may stand above."""

    def known(choice: tuple[int, str]) -> int:
        return len({*map(_column_name, lines[choice[0]].split(choice[1]))} & {*COLUMNS})

    return max(((n, mark) for n in range(min(len(lines), 50)) for mark in ",;\t"), key=known)


def _column_name(cell: str) -> str:
    return re.sub(r"[ -]", "_", cell.strip().strip('"\ufeff').strip().lower())


def _check_header(header: Sequence[str], where: str) -> None:
    if missing := [column for column in COLUMNS if column not in header]:
        raise InputError(f"{where}: the header has no column {', '.join(missing)}. {_MEND}")
    if twice := [column for column in COLUMNS if header.count(column) > 1]:
        raise InputError(f"{where}: the header has column {twice[0]} twice. Remove or rename one.")
