"""Rows of metrics, as CSV and for TensorBoard."""

import csv
import io
import itertools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from symrl.basics import checks, words
from symrl.errors import StorageError
from symrl.storage import files

Row = Mapping[str, float | str]
# symrl's own columns, which a spreadsheet's user may have retyped as "Episode return".
_OWN = {"steps", "episodes", "seconds", "steps_per_second"}
_OWN |= {"episode_return", "episode_length", "eval_return", "eval_std"}


def read_metrics(path: Path) -> list[dict[str, float | str]]:
    """The rows of a metrics file, without empty cells. Text stays text, but `steps` is a number."""
    return [
        {name: cast(float | str, words.number(cell)) for name, cell in row.items()}
        for row in _read(path)[1]
    ]


def _read(path: Path) -> tuple[list[str], list[dict[str, str]]]:
    """The columns, and each row's cells as they were typed.

    Only a last line without its end, and shorter than the one before, is left out as a crash's.
    """
    try:
        text = path.read_text("utf-8-sig")
        header, *lines = [*csv.reader(io.StringIO(text), strict=True)] or [["steps"]]
        names = [n if (n := words.fold(x).replace(" ", "_")) in _OWN else x.strip() for x in header]
        if "steps" not in names:
            raise ValueError(
                f"its first line, {','.join(header)!r:.80}, has no column named steps. It must be "
                "the header, separated by commas"
            )
        if lines and len(lines[-1]) < len([header, *lines][-2]) and not text.endswith("\n"):
            lines.pop()
        rows = [_row(names, cells, n) for n, cells in enumerate(lines, 2) if "".join(cells).strip()]
        return [*filter(None, names)], rows
    except FileNotFoundError:
        return ["steps"], []
    except UnicodeDecodeError:
        raise StorageError(f"Cannot read the metrics in {path}: they are not UTF-8 text.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise StorageError(f"Cannot read the metrics in {path}: {error}.") from None


def _row(names: list[str], cells: list[str], number: int) -> dict[str, str]:
    row: dict[str, str] = {}
    for name, cell in itertools.zip_longest(names, cells, fillvalue=""):
        if cell.strip():
            if not name or name in row:
                raise ValueError(
                    f"row {number} has {cell!r:.40} in a column with no name of its own"
                )
            row[name] = cell
    if not isinstance(words.number(steps := row.get("steps", "")), int | float):
        raise ValueError(f"the steps of row {number} are {steps!r:.40}, not a plain number")
    return row


class CsvLog:
    """Appends rows. Those beyond `steps` are dropped first, as a resumed run makes them again."""

    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        self._as_left: tuple[int, int] | None = None
        names, rows = _read(path)
        self._rewrite(names, [row for row in rows if float(row["steps"]) <= steps])

    def write(self, row: Row) -> None:
        if row.keys() - set(self._columns) or self._stamp() != self._as_left:
            names, rows = _read(self._path)
            self._rewrite(names, [*rows, row])
        else:
            with files.writing(self._path), self._path.open("ab") as file:
                file.write(self._lines([row], header=False))
            self._as_left = self._stamp()

    def close(self) -> None:
        """Nothing stays open between rows."""

    def _stamp(self) -> tuple[int, int] | None:
        """Changes when someone else saves the file, perhaps with other columns."""
        status = self._path.stat() if self._path.exists() else None
        return status and (status.st_size, status.st_mtime_ns)

    def _rewrite(self, names: list[str], rows: Sequence[Row]) -> None:
        self._columns = list(dict.fromkeys([*names, *(key for row in rows for key in row)]))
        files.replace(self._path, self._lines(rows, header=True))
        self._as_left = self._stamp()

    def _lines(self, rows: Sequence[Row], *, header: bool) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows(rows)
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
