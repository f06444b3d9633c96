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


def run(args: argparse.Namespace) -> None:
    from symrl.cli import saved

    path, which = saved.choose_checkpoint(args.dir, args.latest)
    launch = saved.Launch.of_checkpoint(path)
    with saved.load_for_acting(path) as agent:
        written = agent.export(args.out, format=args.format)
    print(f"{launch.algo}, from {which} ({path}, step {agent.steps:,})")
    print(f"Wrote {written}, and checked its actions against the agent's.")
