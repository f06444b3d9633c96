"""`symrl export`."""

import argparse

from symrl.cli import parsing


def add_arguments(parser: parsing.Parser, argv: list[str]) -> None:
    parsing.add_checkpoint(parser)
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("savedmodel", "onnx", "litert"),
        help="By default onnx for a PATH in .onnx, litert for .tflite, and else savedmodel.",
    )
    parser.add_argument(
        "--out", metavar="PATH", required=True, help="A file, or a directory for a SavedModel."
    )
    parsing.add_allow_import(parser)


def run(args: argparse.Namespace) -> None:
    from symrl.launching import records, running

    path, which = records.choose_checkpoint(args.dir, args.latest)
    launch = records.Launch.of_checkpoint(path)
    with running.load_for_acting(path, args.allow_import) as agent:
        written = agent.export(args.out, format=args.format)
    print(f"{launch.algo}, from {which} ({path}, step {agent.steps:,})")
    print(f"Wrote {written}, and checked its actions against the agent's.")
