"""The `symrl` command.

Each command is a module with `add_arguments(parser, argv)` and `run(args)`. Only the chosen one
is imported, and it imports the rest inside `run`, so that help and usage errors come at once.
"""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import symrl
from symrl.cli.parsing import CommandLineError, Parser
from symrl.compiler.runtime import process
from symrl.errors import SymrlError

__all__ = ["main"]

_COMMANDS = {
    "train": "Train an agent, and keep its metrics and checkpoints in a run directory.",
    "resume": "Go on with a run from its newest checkpoint.",
    "fit": "Train an agent with a replay on recorded data, without stepping an environment.",
    "imitate": "Clone recorded actions into an agent's policy, and save the agent.",
    "sweep": "Train several seeds and settings on Ray Tune, and compare them.",
    "eval": "Play greedy episodes with a trained agent, and record them if asked.",
    "export": "Write a trained policy as a SavedModel, ONNX or LiteRT model, or as C.",
    "plot": "Draw learning curves, a run's overview, or an agent's episodes.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    if argv is None:  # the process is ours
        process.configure()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the encoding
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *where, **more: f"symrl: warning: {message}\n"
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except SymrlError as error:
        print(
            "symrl: error:", *filter(None, map(str.strip, str(error).splitlines())), file=sys.stderr
        )
        return 2 if isinstance(error, CommandLineError) else 1
    except KeyboardInterrupt:
        return 130
    except SystemExit as stop:  # after --help, or SIGTERM
        if not isinstance(stop.code, int):
            raise
        return stop.code
    finally:
        warnings.formatwarning = usual
    return 0


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0].startswith("-"):
        _overview().parse(argv)
        raise CommandLineError(f"Name a command: {', '.join(_COMMANDS)}. See symrl --help.")
    name, *rest = argv
    if name not in _COMMANDS:
        from symrl.utils import checks

        raise CommandLineError(str(checks.unknown("command", name, _COMMANDS)))
    command = importlib.import_module(f"symrl.cli.{name}")
    parser = Parser(f"symrl {name}", _COMMANDS[name])
    command.add_arguments(parser, rest)
    args = parser.parse(rest)
    if getattr(args, "ray_address", None) is not None:
        os.environ["RAY_ADDRESS"] = args.ray_address
    command.run(args)


def _overview() -> Parser:
    parser = Parser("symrl", "Train, evaluate and export reinforcement-learning agents.")
    parser.epilog = "symrl COMMAND --help lists the options of a command."
    parser.add_argument("--version", action="version", version=f"symrl {symrl.__version__}")
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", parser_class=argparse.ArgumentParser
    )
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
