"""`symrl export`."""

import argparse

from symrl.cli import parsing
from symrl.utils.spelling import number


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    parsing.add_checkpoint(parser)
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("savedmodel", "onnx", "litert", "c"),
        help="By default the ending decides: .onnx, .tflite, .h, or none for a SavedModel.",
    )
    parser.add_argument(
        "--out", metavar="PATH", required=True, help="A file, or a directory for a SavedModel."
    )
    parser.add_argument(
        "--batch", metavar="N", type=number, help="Fix the rows. By default any number, or 1 for c."
    )
    parser.add_argument(
        "--outputs",
        metavar="NAMES",
        type=lambda text: text.replace(",", " ").split(),
        help="Keep only these, of action,pdist,next_state.",
    )
    parsing.add_allow_import(parser)


def run(args: argparse.Namespace) -> None:
    from symrl.experiments import records, running
    from symrl.export import header
    from symrl.export.writing import format_of

    format = format_of(args.out, args.format)
    path, which = records.choose_checkpoint(args.dir, args.latest)
    launch = records.Launch.of_checkpoint(path)
    with running.load_for_acting(path, args.allow_import) as agent:
        written = agent.export(args.out, format=format, batch=args.batch, outputs=args.outputs)
    print(f"{launch.algo}, from {which} ({path}, {running.age(agent)})")
    if format == "c" and header.compiler() is None:
        print(f"Wrote {written}, which was not run.")
    else:
        print(f"Wrote {written}, and checked its actions against the agent's.")
