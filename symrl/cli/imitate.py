"""`symrl imitate`."""

import argparse
import shlex

from symrl.cli import parsing, train
from symrl.utils.spelling import number


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    train.add_arguments(parser, argv, "epochs")
    add = parser.add_argument
    add(
        "--cloning-batch-size",
        metavar="N",
        type=number,
        default=256,
        help="The agent's options are for its later training, and this is for now. (default: 256)",
    )
    add("--cloning-lr", metavar="X", type=number, default=3e-3, help="Likewise. (default: 0.003)")


def run(args: argparse.Namespace) -> None:
    from symrl.experiments import running

    options = {"batch_size": args.cloning_batch_size, "learning_rate": args.cloning_lr}
    running.imitate(args.out, train.planned(args), args.data, options)
    print(f"Wrote {args.out}. To train on: symrl train --from {shlex.quote(args.out)} ...")
