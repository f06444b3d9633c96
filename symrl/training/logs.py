"""Rows of metrics, as CSV and for TensorBoard."""

import csv
import io
import itertools
import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import charset_normalizer

from symrl.checkpoint import files
from symrl.errors import StorageError
from symrl.utils import checks, spelling

Row = Mapping[str, float | str]
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that spreadsheets write, the strictest first
_SEPARATORS = ",;\t|"
_NUMBERS = {
    mark: re.compile(
        rf"[-+\u2212]?(\d*|[1-9]\d{{0,2}}([{group}'\u2019\s]\d{{3}})+)(\{mark}\d*)?(?<=\d)([eE][-+\u2212]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
"""How a number is spelled, by its decimal mark."""


def column_name(typed: str) -> str:
    """One name for "Episode Return" and "episode_return"."""
    return spelling.fold(typed).replace(" ", "_")


def read_metrics(path: Path) -> list[dict[str, float | str]]:
    """The rows of a metrics file by step, without empty cells. Text stays text."""
    table = _read(path)
    plain = [*map(column_name, table.columns)]
    names = {x: k if plain.count(k) == 1 else x for x, k in zip(table.columns, plain, strict=True)}
    return [
        {names[name]: cast(float | str, spelling.number(cell)) for name, cell in row.items()}
        for row in table.rows
    ]


@dataclass
class _Table:
    """A metrics file, with names and text as they were typed."""

    titles: list[str]
    """The lines above the header."""
    columns: list[str]
    rows: list[dict[str, str]]


def _read(path: Path) -> _Table:
    try:
        fitting = charset_normalizer.from_bytes(
            path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf
        )
        if not fitting:
            raise ValueError("their encoding is unknown. Save them as UTF-8")
        # Not the likeliest one, since a few letters among numbers are too little to judge by.
        text = str(min(fitting, key=lambda match: _ENCODINGS.index(match.encoding)))
        return _parse(text if text.strip() else "steps")
    except FileNotFoundError:
        return _Table([], ["steps"], [])
    except (OSError, ValueError, csv.Error) as error:
        raise StorageError(f"Cannot read the metrics in {path}: {error}.") from None


def _parse(text: str) -> _Table:
    """A last line without its end, and shorter than the one before, is left out as a crash's."""
    lines = io.StringIO(text, newline=None).readlines()
    start, separator = _find_header(lines)
    header, *body = csv.reader(lines[start:], delimiter=separator, strict=True)
    names = ["steps" if column_name(name) == "steps" else name.strip() for name in header]
    if body and len(body[-1]) < len([header, *body][-2]) and not lines[-1].endswith("\n"):
        body.pop()
    if separator != "," or '"' in text:  # else no number has a comma, and long files stay quick
        mark = _decimal_mark([cell.strip() for cells in body for cell in cells], separator)
        body = [[_with_point(cell, mark) for cell in cells] for cells in body]
    rows = [_row(names, x, n) for n, x in enumerate(body, start + 2) if "".join(x).strip()]
    above = (line.strip(_SEPARATORS + " \n") for line in lines[:start])
    titles = [line for line in above if line not in ("", "sep=")]
    return _Table(titles, [*filter(None, names)], sorted(rows, key=lambda x: float(x["steps"])))


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The first line that has a column of steps, and the separator that sets that apart."""
    for (number, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        if "steps" in map(column_name, next(csv.reader([line], delimiter=separator))):
            return number, separator
    raise ValueError(
        "no line is a header with a column named steps, separated by commas, semicolons or tabs"
    )


def _decimal_mark(cells: list[str], separator: str) -> str:
    """The one with which more of the cells are numbers. "1,234" alone does not tell."""
    doubtful = [cell for cell in cells if "," in cell or "." in cell]
    points, commas = ([*filter(_NUMBERS[mark].fullmatch, doubtful)] for mark in ".,")
    if points and points == commas and separator != ",":
        raise ValueError(
            f"nothing tells whether {points[0]} has decimals or thousands. Save them with commas "
            "between the columns, and decimal points"
        )
    return "," if len(commas) > len(points) else "."


def _with_point(cell: str, mark: str) -> str:
    if not _NUMBERS[mark].fullmatch(cell.strip()):
        return cell
    return re.sub(rf"[^-+\deE{mark}]", "", cell.replace("\u2212", "-")).replace(mark, ".")


def _row(names: list[str], cells: list[str], number: int) -> dict[str, str]:
    row: dict[str, str] = {}
    for name, cell in itertools.zip_longest(names, cells, fillvalue=""):
        if cell.strip():
            if not name or name in row:
                raise ValueError(
                    f"row {number} has {cell!r:.40} in a column with no name of its own"
                )
            row[name] = cell
    if not isinstance(spelling.number(steps := row.get("steps", "")), int | float):
        raise ValueError(f"the steps of row {number} are {steps!r:.40}, not a plain number")
    return row


class CsvLog:
    """Appends rows. Those beyond `steps` are dropped first, as a resumed run makes them again."""

    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        self._as_left: tuple[int, int] | None = None
        self._own: set[str] = set()
        """The names of the metrics written so far."""
        table = _read(path)
        table.rows = [row for row in table.rows if float(row["steps"]) <= steps]
        self._rewrite(table)

    def write(self, row: Row) -> None:
        self._own |= row.keys()
        if row.keys() - set(self._columns) or self._stamp() != self._as_left:
            self._rewrite(_read(self._path), row)
        else:
            with files.writing(self._path), self._path.open("ab") as file:
                file.write(self._lines([row]))
            self._as_left = self._stamp()

    def close(self) -> None:
        """Nothing stays open between rows."""

    def _stamp(self) -> tuple[int, int] | None:
        """Changes when someone else saves the file, perhaps with other columns."""
        status = self._path.stat() if self._path.exists() else None
        return status and (status.st_size, status.st_mtime_ns)

    def _rewrite(self, table: _Table, *new: Row) -> None:
        """In symrl's own form. A column that was retyped gets its metric's name back."""
        missing = {column_name(name): name for name in sorted(self._own - {*table.columns})}
        names = {x: x if x in self._own else missing.pop(column_name(x), x) for x in table.columns}
        rows = [*({names[x]: cell for x, cell in row.items()} for row in table.rows), *new]
        self._columns = list(dict.fromkeys([*names.values(), *(x for row in new for x in row)]))
        titles = "".join(f"{line}\n" for line in table.titles).encode()
        files.replace(self._path, titles + self._lines([{x: x for x in self._columns}, *rows]))
        self._as_left = self._stamp()

    def _lines(self, rows: Sequence[Row]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode(errors="replace")


class TensorBoardLog:
    def __init__(self, path: Path, steps: int) -> None:
        writers = checks.optional_module(
            "tensorboard.summary.writer.event_file_writer", extra="tensorboard"
        )
        self._events = checks.optional_module(
            "tensorboard.compat.proto.event_pb2", extra="tensorboard"
        )
        self._writer = writers.EventFileWriter(str(path))
        # This event makes TensorBoard forget what an interrupted run wrote beyond `steps`.
        restart = self._events.SessionLog(status=self._events.SessionLog.START)
        self._writer.add_event(self._events.Event(step=steps + 1, session_log=restart))

    def write(self, row: Row) -> None:
        event = self._events.Event(step=int(row["steps"]), wall_time=time.time())
        for key, value in row.items():
            if key != "steps":
                event.summary.value.add(tag=key, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
