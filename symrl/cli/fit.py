"""`symrl fit`."""

import argparse

from symrl.cli import parsing, train


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    train.add_arguments(parser, argv, "updates")


def run(args: argparse.Namespace) -> None:
    from symrl.experiments import running
    from symrl.training import datasets

    running.start(args.out, train.planned(args) | {"data": datasets.name_of(args.data)})
