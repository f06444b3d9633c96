"""Rows of metrics, as CSV and for TensorBoard."""

import csv
import io
import time
from collections.abc import Mapping
from pathlib import Path

from symrl.basics import checks
from symrl.errors import StorageError
from symrl.storage import files

Row = Mapping[str, float]


def read_metrics(path: Path) -> list[dict[str, float]]:
    """The rows of a metrics file, without their empty cells or a last line that was cut off."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        lines = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
        rows = [{key: _number(value) for key, value in row.items() if value} for row in lines]
        if all("steps" in row for row in rows if row):
            return [row for row in rows if row]
        raise ValueError("a row has no steps")
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise StorageError(f"Cannot read the metrics in {path}: {error}") from None


def _number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


class CsvLog:
    """Appends rows. Those beyond `steps` are dropped first, as a resumed run makes them again."""

    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        self._columns = ["steps"]
        self._rewrite([row for row in read_metrics(path) if row["steps"] <= steps])

    def write(self, row: Row) -> None:
        if row.keys() - set(self._columns):
            self._rewrite([*read_metrics(self._path), row])
        else:
            with files.writing(self._path), self._path.open("ab") as file:
                file.write(self._lines([row], header=False))

    def close(self) -> None:
        """Nothing stays open between rows."""

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(key for row in rows for key in row)]))
        files.replace(self._path, self._lines(rows, header=True))

    def _lines(self, rows: list[Row], *, header: bool) -> bytes:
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
