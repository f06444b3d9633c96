"""PPO learns Boxing from the 128 bytes of the Atari's RAM. Needs the `atari` extra."""

import argparse

import symrl


def make_agent(n_envs):
    return symrl.PPO(
        "ALE/Boxing-v5",
        env_kwargs={"obs_type": "ram"},
        policy=symrl.AtariRAMPolicy(n_actions=18),
        n_envs=n_envs,
        normalize_observations=True,  # the bytes that matter vary little; this brings them out
        gamma=0.98,
        epochs=4,
        entropy_weight=0.01,
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--n-envs", type=int, default=8)
    arguments = parser.parse_args(argv)

    with make_agent(arguments.n_envs) as agent:
        agent.train(arguments.steps)
        print("Greedy score:", agent.evaluate(episodes=1))
    return agent


if __name__ == "__main__":
    main()
