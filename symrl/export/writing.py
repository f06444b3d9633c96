"""Puts a converted model in its place, without harming what is there."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from symrl.checkpoint import files
from symrl.errors import InvalidInputError, StorageError, SymrlError
from symrl.export.formats import to_litert, to_onnx, to_saved_model
from symrl.export.header import to_header
from symrl.export.model import DESCRIPTION_FORMAT, Model
from symrl.utils import checks

FORMATS = ("savedmodel", "onnx", "litert", "c")
_BY_SUFFIX = {".onnx": "onnx", ".tflite": "litert", ".h": "c"}
# An ending like a file's, and not like that of model.v2, lr-0.001 or policy.savedmodel.
_FOREIGN = re.compile(
    r"\.(?!((v|seed|run|step|iter|epoch|trial)\d+|tf|model|best|final|latest|prod)$)"
    r"[a-z][a-z0-9]{0,5}|\.(safetensors|pickle|weights)"
)
_DESCRIPTION = "description.json"


def format_of(path: files.PathLike, format: str | None) -> str:
    """The one that was asked for, or else the one that the ending names."""
    if format is not None:
        return checks.choice("format", format, FORMATS)
    path = files.as_path(path)
    ending = path.suffix.lower()
    if ending not in _BY_SUFFIX and _FOREIGN.fullmatch(ending) and not path.is_dir():
        raise InvalidInputError(
            f"The ending {path.suffix} names no format of symrl's. Use .onnx, .tflite or .h; or, "
            'for a SavedModel directory, no ending or format="savedmodel".'
        )
    return _BY_SUFFIX.get(ending, "savedmodel")


def write_model(model: Model, path: files.PathLike, format: str) -> Path:
    """Converts, checks and writes the model and its description. Returns the path."""
    path = files.as_path(path)
    is_directory = format == "savedmodel"
    with files.writing(path), tempfile.TemporaryDirectory() as name:
        description = path / _DESCRIPTION if is_directory else Path(f"{path}.json")
        _check_place(path, description, is_directory)
        scratch = Path(name)
        with _converting(format):
            if is_directory:
                to_saved_model(model, scratch)
                # The weights are constants in saved_model.pb, so replacing that one file, last,
                # switches models atomically. A fingerprint is optional and would go stale.
                made = [*sorted(scratch.glob("variables/*")), scratch / "saved_model.pb"]
                contents = {path / file.relative_to(scratch): file.read_bytes() for file in made}
            elif format == "c":
                contents = {path: to_header(model, scratch, path.stem)}
            else:
                contents = {path: (to_onnx if format == "onnx" else to_litert)(model, scratch)}
        description.parent.mkdir(parents=True, exist_ok=True)
        if not description.exists():  # it marks the place as ours, should we be interrupted
            files.write_json(description, model.describe(format))
        for target, content in contents.items():
            target.parent.mkdir(exist_ok=True)
            files.replace(target, content)
        files.write_json(description, model.describe(format))
    return path


def _check_place(path: Path, description: Path, is_directory: bool) -> None:
    if path.exists() and path.is_dir() != is_directory:
        needs = "a directory" if is_directory else "a file"
        raise StorageError(f"This format is written as {needs}, which {path} is not.")
    if files.has_format(description, DESCRIPTION_FORMAT):
        return
    if is_directory:
        taken = bool(files.names_in(path) - {_DESCRIPTION + files.PARTIAL})
    else:
        taken = any(p.exists() and p.stat().st_size for p in (path, description))
    if taken:
        raise StorageError(
            f"{path} holds something that symrl did not export. Choose another path."
        )


@contextlib.contextmanager
def _converting(format: str) -> Iterator[None]:
    try:
        yield
    except (SymrlError, OSError):
        raise
    except Exception as error:  # each converter and runtime has error types of its own
        raise InvalidInputError(
            f"This network cannot be exported to {format}: {error!s:.500}"
        ) from error
