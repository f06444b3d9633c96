"""`symrl imitate`."""

import argparse
import shlex

from symrl.cli import parsing, train


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    train.add_arguments(parser, argv, "epochs")


def run(args: argparse.Namespace) -> None:
    from symrl.launching import running

    running.imitate(args.out, train.planned(args), args.data)
    print(f"Wrote {args.out}. To train on: symrl train --from {shlex.quote(args.out)} ...")
