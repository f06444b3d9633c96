"""Checkpoints: a directory of versioned JSON and plain arrays. Nothing is ever unpickled.

`checkpoint.json` names a folder of `.npy` files. A save writes a new folder and then replaces
that one file, so at every moment the directory holds a whole checkpoint, the old or the new.
The JSON holds only the outline of a state: long lists and texts are files in that folder too.
"""

import contextlib
import copy
import hashlib
import json
import os
import re
import secrets
import shutil
import threading
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from symrl.checkpoint import codec, files
from symrl.checkpoint.migrations import VERSION, upgraded
from symrl.errors import (
    CheckpointError,
    DamagedCheckpointError,
    InvalidInputError,
    MissingExtraError,
    StorageError,
)
from symrl.utils import checks
from symrl.utils.types import State, Stateful

FORMAT = "symrl-checkpoint"
MANIFEST = "checkpoint.json"
_PLAIN = "plain data"  # no keyword has this name
_ARRAYS = re.compile(r"arrays-[0-9a-f]{12}")
_writing = threading.Lock()  # or two saves to one path would each remove the other's arrays


def save_state(path: files.PathLike, **parts: object) -> None:
    """Saves a script's own objects by name: parts, executors, updaters, replays, compiled steps.

    Args:
        path: The checkpoint's directory.
        **parts: Anything with `get_state` and `set_state`, a NumPy generator, or plain data:
            numbers, text, arrays, and lists and dicts of those.
    """
    plain = {name: part for name, part in parts.items() if codec.is_data(part)}
    states = {k: stateful(k, part).get_state() for k, part in parts.items() if k not in plain}
    write(path, "parts", states | {_PLAIN: plain})


def restore_state(path: files.PathLike, **parts: object) -> State:
    """Loads what `save_state` saved into the objects of the same names, or changes nothing.

    An array is filled in place.

    Returns:
        The plain data that was saved, by name.
    """
    objects = {name: stateful(name, part) for name, part in parts.items()}
    saved = read(path, "parts")
    plain = copy.deepcopy(saved.pop(_PLAIN, {}))
    saved |= {name: {"array": value} for name, value in plain.items()}
    for name in objects:
        if name not in saved:
            raise CheckpointError(f"{path}: {checks.unknown('part', name, saved)}")
    before = {name: one.get_state() for name, one in objects.items()}
    touched = []
    try:
        for name, one in objects.items():
            with restoring(f"{name} from {path}"):
                touched.append(name)
                one.set_state(saved[name])
    except BaseException:
        for name in reversed(touched):
            objects[name].set_state(before[name])
        raise
    return plain


@contextlib.contextmanager
def restoring(what: str) -> Iterator[None]:
    """Reports state of the wrong form as a checkpoint that does not fit."""
    try:
        yield
    except MissingExtraError:
        raise
    except (CheckpointError, InvalidInputError) as error:
        kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
        raise kind(f"Cannot load {what}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise CheckpointError(
            f"Cannot load {what}: its contents do not fit ({error!r})."
        ) from error


def write(path: files.PathLike, kind: str, state: State) -> None:
    """Saves whatever the codec takes."""
    path = files.as_path(path)
    encoded, arrays = codec.encode(state)
    with _writing, files.writing(path):
        if path.exists() and not is_ours(path):
            raise StorageError(
                f"{path} holds something that is no checkpoint. Choose another path."
            )
        folder = path / f"arrays-{secrets.token_hex(6)}"
        folder.mkdir(parents=True)
        try:
            records = [_write_array(folder / f"{i}.npy", array) for i, array in enumerate(arrays)]
            files.sync_directory(folder)
            body = {"kind": kind, "folder": folder.name, "arrays": records, "state": encoded}
            header = {"format": FORMAT, "version": VERSION, "sha256": _digest(body)}
            _check_reading(path, content := files.as_json(header | body), arrays)
            files.replace(path / MANIFEST, content)
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        _remove_arrays(path, keep=folder)


def _check_reading(path: Path, content: bytes, arrays: list[np.ndarray]) -> None:
    """Only what reads back may take the place of the earlier checkpoint."""
    try:
        codec.decode(_checked_manifest(path, content)["state"], arrays.__getitem__)
    except (CheckpointError, ValueError, RecursionError) as error:
        raise StorageError(
            f"Nothing was written to {path}, since this state would not load. Keep to numbers, "
            "text and arrays, in lists and dicts that are not nested deeply."
        ) from error


def read(
    path: files.PathLike, kind: str | None, pick: Callable[[State], State] | None = None
) -> State:
    """The state that `write` saved, after checking every byte. Arrays are read-only.

    `pick` chooses among the state's nested dicts, so that the rest of it need not be read.
    """
    path = files.as_path(path)
    manifest = read_manifest(path)
    while True:
        try:
            return _read(path, manifest, kind, pick)
        except DamagedCheckpointError:
            if manifest == (manifest := read_manifest(path)):  # else a save has just replaced it
                raise


def _read(
    path: Path, manifest: State, kind: str | None, pick: Callable[[State], State] | None
) -> State:
    with restoring(str(path)):
        if kind not in (None, manifest["kind"]):
            opener = "symrl.load" if manifest["kind"] == "agent" else "symrl.restore_state"
            raise CheckpointError(f"it holds {manifest['kind']!r}, which {opener} opens.")
        if not _ARRAYS.fullmatch(manifest["folder"]):
            raise CheckpointError(f"{manifest['folder']!r} is no name for a folder of arrays.")
        folder, records, state = path / manifest["folder"], manifest["arrays"], manifest["state"]
        wanted = state if pick is None else pick(state)
        decoded = codec.decode(wanted, lambda i: _read_array(folder / f"{i}.npy", records[i]))
        return upgraded(decoded, manifest["version"], path)


def exists(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def remove(path: Path) -> None:
    """Deletes a checkpoint, whole or unfinished, and leaves any other files in its directory."""
    for name in (MANIFEST, MANIFEST + files.PARTIAL):
        (path / name).unlink(missing_ok=True)
    _remove_arrays(path)
    with contextlib.suppress(OSError):
        path.rmdir()


def _remove_arrays(path: Path, keep: Path | None = None) -> None:
    for entry in path.iterdir():
        if _ARRAYS.fullmatch(entry.name) and entry != keep:
            shutil.rmtree(entry, ignore_errors=True)


def is_ours(path: Path) -> bool:
    """Whether `path` is a checkpoint, what an interrupted save left of one, or empty."""
    if not path.is_dir():
        return False
    names = files.names_in(path)
    others = {name for name in names if not _ARRAYS.fullmatch(name)}
    leftovers = {MANIFEST, MANIFEST + files.PARTIAL} if len(others) < len(names) else set()
    return others <= leftovers or files.has_format(path / MANIFEST, FORMAT)


def read_manifest(path: Path) -> State:
    """The checked JSON of a checkpoint, without touching its arrays."""
    file = path / MANIFEST
    if not file.is_file():
        reason = f"it has no {MANIFEST}" if path.exists() else "it does not exist"
        raise CheckpointError(f"{path} is not a symrl checkpoint: {reason}.")
    try:
        content = file.read_bytes()
    except OSError as error:
        _raise_if_out_of_reach(file, error)
        content = b""  # it has just been removed
    return _checked_manifest(path, content)


def _checked_manifest(path: Path, content: bytes) -> State:
    file = path / MANIFEST
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{file} is damaged or truncated: {error}") from None
    if not isinstance(manifest, dict) or manifest.pop("format", None) != FORMAT:
        raise CheckpointError(
            f"{path} is not a symrl checkpoint: another program wrote {MANIFEST}."
        )
    if (version := manifest.pop("version", None)) not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{path} has format version {version!r:.20}, and this symrl reads up to {VERSION}. "
            "If it comes from a newer symrl, upgrade."
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        raise DamagedCheckpointError(f"{file} was altered or damaged: its checksum does not match.")
    return manifest | {"version": int(version)}


def _digest(body: object) -> str:
    """Of the data and not its spelling, so that other line ends or indents do no harm."""
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_array(path: Path, array: np.ndarray) -> State:
    with path.open("wb") as file:
        # np.save would copy a strided view element by element, and hide the cause of a failure.
        header = np.lib.format.header_data_from_array_1_0(array) | {"fortran_order": False}
        np.lib.format.write_array_header_1_0(file, header)
        rows = np.atleast_1d(array)
        chunk = max(1, 2**24 * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), chunk):
            file.write(rows[start : start + chunk].tobytes())
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": path.stat().st_size, "sha256": _file_digest(path)}


def _read_array(path: Path, record: State) -> np.ndarray:
    try:
        if not path.is_file():
            raise ValueError("it is missing")
        if (size := path.stat().st_size) != record["bytes"]:
            raise ValueError(
                f"it is truncated or altered: {size} bytes in place of {record['bytes']}"
            )
        # A map allocates nothing, whatever shape the header claims, and refuses Python objects.
        array = np.lib.format.open_memmap(path, mode="r")
        if array.dtype.kind not in "biuf":
            raise ValueError(f"it holds {array.dtype}, not numbers")
        if _file_digest(path) != record["sha256"]:
            raise ValueError("it was altered: its checksum does not match")
    except (OSError, ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        _raise_if_out_of_reach(path, error)
        raise DamagedCheckpointError(
            f"{path.parent.name}/{path.name} is damaged: {error}."
        ) from None
    # Each map holds a file open, so only the large arrays stay on disk.
    return np.asarray(array) if size > 2**20 else np.array(array)


def _raise_if_out_of_reach(path: Path, error: Exception) -> None:
    """A lack of permission or of memory is no reason to go back to an earlier checkpoint."""
    if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None


class _GeneratorState:
    def __init__(self, generator: np.random.Generator) -> None:
        self._bits = generator.bit_generator

    def get_state(self) -> State:
        return {**self._bits.state}

    def set_state(self, state: State) -> None:
        self._bits.state = state


class _ArrayState:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def get_state(self) -> State:
        return {"array": self._array.copy()}

    def set_state(self, state: State) -> None:
        if (shape := np.shape(state["array"])) != self._array.shape:
            raise CheckpointError(f"it was saved with shape {shape}, not {self._array.shape}.")
        np.copyto(self._array, state["array"], "safe")


def stateful(name: str, part: Any) -> Stateful:
    if isinstance(part, np.ndarray):
        return _ArrayState(part)
    if codec.is_data(part):
        raise InvalidInputError(f"{name} is plain data, which restore_state returns. Leave it out.")
    if isinstance(part, np.random.Generator):
        return _GeneratorState(part)
    if not (hasattr(part, "get_state") and hasattr(part, "set_state")):
        raise InvalidInputError(f"{name} needs get_state and set_state methods; got {part!r:.80}.")
    return part
