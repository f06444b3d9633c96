"""Writing files so that a crash or a full disk leaves the earlier version whole."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from symrl.errors import InvalidInputError, StorageError, SymrlError
from symrl.utils.types import State

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"
_LITTER = {"lost+found", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
_LITTER |= {"__macosx", "icon\r", "@eadir"}
_NO_LOCKS = {errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS}


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidInputError(f"Expected a path, got {path!r:.80}.")
    return Path(path).expanduser()


def names_in(path: Path) -> set[str]:
    """What a directory holds, apart from hidden files and others that systems leave about."""
    names = (entry.name for entry in path.iterdir()) if path.exists() else ()
    return {name for name in names if name[0] != "." and name.lower() not in _LITTER}


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports the operating system's errors as failures to write `path`."""
    try:
        yield
    except SymrlError:
        raise
    except OSError as error:
        problem = StorageError(f"Cannot write {path}: {error.strerror or error}.")
        problem.errno = error.errno
        raise problem from error


def replace(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
        sync_directory(path.parent)


def as_json(data: object) -> bytes:
    return (json.dumps(data, indent=1) + "\n").encode()


def write_json(path: Path, data: object) -> None:
    replace(path, as_json(data))


def read_record(file: Path, name: str, version: int) -> State:
    """A JSON file that symrl wrote in this version of the format `name`."""
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"Cannot read {file}: {error}") from None
    if not isinstance(record, dict) or record.get("format") != name:
        raise StorageError(f"{file} belongs to another program.")
    if record.get("version") != version:
        raise StorageError(f"{file} comes from a newer symrl, which you need to open it.")
    return record


def lock_at(path: Path) -> filelock.BaseFileLock:
    """One that the system frees if we are killed, which a mere marker file would not be."""
    return filelock.FileLock(path, fallback_to_soft=False)


def acquire(lock: filelock.BaseFileLock, complaint: str) -> None:
    """Takes a `FileLock` at once, or says `complaint`. Some file systems have no locks."""
    with writing(Path(lock.lock_file).parent):
        try:
            lock.acquire(blocking=False)
        except TimeoutError:
            raise StorageError(complaint) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise


def has_format(path: Path, name: str) -> bool:
    """Whether `path` is a JSON file that symrl wrote in the format `name`."""
    try:
        with path.open("rb") as file:
            return f'"format": "{name}"'.encode() in file.read(200)
    except OSError:
        return False


def sync_directory(path: Path) -> None:
    """Makes new names in a directory survive a power cut, where the system allows it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
