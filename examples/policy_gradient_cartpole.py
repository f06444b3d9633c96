"""REINFORCE on CartPole, until an evaluation reaches 475."""

import argparse

import symrl


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    with symrl.PolicyGradient("CartPole-v1", n_envs=4, seed=0) as agent:
        agent.train(parser.parse_args(argv).steps, target_return=475)
        print(f"After {agent.steps:,} steps:", agent.evaluate(episodes=10, seed=1))
        print(
            "Probabilities with the pole leaning right:", agent.policy.get_probs([[0, 0, 0.1, 0]])
        )


if __name__ == "__main__":
    main()
