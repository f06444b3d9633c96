"""An argument parser with one-line errors, and the ways in which text becomes a value."""

import argparse
import ast
import contextlib
import json
import re
import tomllib
from collections.abc import Sequence
from typing import NoReturn

from symrl.errors import InvalidInputError
from symrl.utils.spelling import nearest


class CommandLineError(InvalidInputError):
    """The arguments do not form a command."""


class Parser(argparse.ArgumentParser):
    """Raises where argparse would print its usage and exit."""

    def __init__(self, prog: str, description: str) -> None:
        # An abbreviation in a script would break when a new option shares its beginning.
        super().__init__(prog, description=description, allow_abbrev=False)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # -1e3 is a value, not a flag

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Also takes `_` for `-` in a flag."""
        words: list[str] = []
        for place, word in enumerate(argv):
            if word == "--":
                return self.parse_args([*words, *argv[place:]])
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                words.append(self._known(flag.replace("_", "-")) + equals + value)
            else:
                words.append(word)
        return self.parse_args(words)

    def error(self, message: str) -> NoReturn:
        raise CommandLineError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def _known(self, flag: str) -> str:
        flags = self._option_string_actions
        if flag in flags:
            return flag
        shown = [name for name, action in flags.items() if action.help != argparse.SUPPRESS]
        meant = nearest(flag, shown)
        hint = f"Did you mean {meant}?" if meant else f"See {self.prog} --help."
        raise CommandLineError(f"Unknown option {flag}. {hint}")


def add_checkpoint(parser: Parser) -> None:
    parser.add_argument("dir", metavar="DIR", help="A run directory or a checkpoint.")
    parser.add_argument(
        "--latest", action="store_true", help="Use a run's newest checkpoint, not its best."
    )


def add_allow_import(parser: Parser) -> None:
    parser.add_argument(
        "--allow-import",
        action="store_true",
        help="Import a saved module:Class, module:Id or wrapper. This runs that module.",
    )


def add_ray_address(parser: Parser) -> None:
    parser.add_argument(
        "--ray-address",
        metavar="HOST:PORT",
        help="The Ray cluster to use, as with RAY_ADDRESS. By default a local Ray, if needed.",
    )


def add_env_kwargs(parser: Parser) -> None:
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        type=_keyword,
        default=[],
        metavar="KEY=VALUE",
        help="Keywords for the environment, such as g=9.81. Values are TOML or plain text.",
    )
    parser.add_argument(
        "--wrapper",
        action="append",
        dest="wrappers",
        metavar="NAME",
        help="Wrap each environment, as in 'gymnasium.wrappers.FrameStackObservation(4)'. Repeat "
        "it for more, the innermost first. It replaces saved wrappers; none gives none.",
    )


def wrappers(texts: object) -> list[str]:
    """What `--wrapper` or a file gives."""
    texts = [texts] if isinstance(texts, str) else texts
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise InvalidInputError(f"wrappers must be a list of names, got {texts!r:.80}.")
    return [text.strip() for text in texts if text.strip().lower() != "none"]


def _keyword(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, literal(value)


def read_toml(text: str) -> dict[str, object]:
    """Dates and times stay text, which is how an environment would take them."""
    return json.loads(json.dumps(tomllib.loads(text), default=str))


def literal(text: str) -> object:
    """The TOML or Python value that text spells, or else the text."""
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return read_toml(f"value = {text}")["value"]
    # Python's spellings count too: as text, "False" would be true.
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(text.strip())
        json.dumps(value)
        return value
    return text
