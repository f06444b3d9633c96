import sys
from dataclasses import dataclass

import pytest

from symrl.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty directory. The first argument is split at its spaces."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(words, *more):
        capsys.readouterr()
        return Result(main([*words.split(), *map(str, more)]), *capsys.readouterr())

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail with one line, and returns that line."""

    def run(*words):
        result = cli(*words)
        assert result.status in (1, 2)
        assert result.err.startswith("symrl: error: ") and result.err.count("\n") == 1
        return result.err

    return run
