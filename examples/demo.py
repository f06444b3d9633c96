"""Trains DDPG on Pendulum, evaluates it, exports a SavedModel, and plays with that."""

import argparse

from savedmodel_inference import play

import symrl


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--out", default="runs/demo-model")
    arguments = parser.parse_args(argv)

    with symrl.DDPG("Pendulum-v1", seed=0) as agent:
        print("Before training:", agent.evaluate(episodes=5))
        agent.train(arguments.steps)
        print("After training: ", agent.evaluate(episodes=20), "(-200 counts as solved)")
        print("Exported to", agent.export(arguments.out))
    play(arguments.out, "Pendulum-v1", episodes=3)


if __name__ == "__main__":
    main()
