"""An argument parser with one-line errors, and the ways in which text becomes a value."""

import argparse
import ast
import contextlib
import difflib
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from symrl.errors import InvalidInputError


class CommandLineError(InvalidInputError):
    """The arguments do not form a command."""


class Parser(argparse.ArgumentParser):
    """Raises where argparse would print its usage and exit."""

    def __init__(self, prog: str, description: str) -> None:
        # An abbreviation in a script would break when a new option shares its beginning.
        super().__init__(prog, description=description, allow_abbrev=False)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Also takes `_` for `-` in a flag, and negative values such as -1e3."""
        words: list[str] = []
        for place, word in enumerate(argv):
            if word == "--":
                return self.parse_args([*words, *argv[place:]])
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                words.append(self._known(flag.replace("_", "-")) + equals + value)
            elif re.match(r"-\.?\d", word) and words and words[-1] in self._option_string_actions:
                words[-1] += f"={word}"
            else:
                words.append(word)
        return self.parse_args(words)

    def error(self, message: str) -> NoReturn:
        raise CommandLineError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def _known(self, flag: str) -> str:
        flags = self._option_string_actions
        if flag in flags:
            return flag
        nearest = difflib.get_close_matches(flag, flags, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"See {self.prog} --help."
        raise CommandLineError(f"Unknown option {flag}. {hint}")


def number(text: Any) -> Any:
    """The number that text spells. Anything else stays as it is, for a check to refuse by name."""
    if isinstance(text, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(text)
    return text


def add_checkpoint(parser: Parser) -> None:
    parser.add_argument("dir", metavar="DIR", help="A run directory or a checkpoint.")
    parser.add_argument(
        "--latest", action="store_true", help="Use a run's newest checkpoint, not its best."
    )


def add_allow_import(parser: Parser) -> None:
    parser.add_argument(
        "--allow-import",
        action="store_true",
        help="Import the module of a saved module:Id environment. This runs its code.",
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


def env_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON gives them back, so that a resumed run makes the same environment."""
    named = {key.strip().replace("-", "_"): value for key, value in keywords.items()}
    return json.loads(json.dumps(named, default=str))


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return key, tomllib.loads(f"value = {value}")["value"]
    # Python's spellings count too: as text, "False" would be true.
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        literal = ast.literal_eval(value.strip())
        json.dumps(literal)
        return key, literal
    return key, value
