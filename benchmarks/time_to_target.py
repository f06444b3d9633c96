"""Minutes from launch until a greedy evaluation reaches a target, on one core.

Every run is a fresh process, so imports and compiling count. All stop at the same steps to play the
same episodes, and that time counts too. symrl has its defaults. The peers have the settings of the
RL Baselines3 Zoo for MuJoCo, which are their defaults after 10,000 random steps.
"""

import argparse
import os
import subprocess
import sys
import time

TARGETS = {"HalfCheetah-v5": 6000, "Hopper-v5": 2500, "Ant-v5": 3000}
PERIOD, EPISODES = 5000, 3


def make(library, algorithm, env, seed):
    """Functions that train for some steps, and that give the greedy action."""
    if library == "symrl":
        import symrl

        agent = getattr(symrl, algorithm)(env, seed=seed)
        return lambda steps: agent.train(steps, progress=False), agent.predict
    peer = __import__({"sb3": "stable_baselines3", "sbx": "sbx"}[library])
    model = getattr(peer, algorithm)("MlpPolicy", env, seed=seed, learning_starts=10_000)
    return (
        lambda steps: model.learn(steps, reset_num_timesteps=False),
        lambda obs: model.predict(obs, deterministic=True)[0],
    )


def score(env, act, episodes):
    total = 0.0
    for episode in range(episodes):
        obs, over = env.reset(seed=1000 + episode)[0], False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, over = total + float(reward), terminated or truncated
    return total / episodes


def contestant(library, algorithm, env_id, seed):
    """Prints the steps and the score of each evaluation, for ever."""
    import gymnasium as gym

    train, act = make(library, algorithm, env_id, int(seed))
    env, steps = gym.make(env_id), 0
    while True:
        train(PERIOD)
        steps += PERIOD
        print(steps, score(env, act, EPISODES), flush=True)


def race(python, name, env, seed, limit):
    """The minutes that it took, or ran for until the `limit`."""
    start, best = time.perf_counter(), -float("inf")
    command = [python, __file__, "contestant", *name.split(":"), env, str(seed)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            steps, score = map(float, line.split())
            best, minutes = max(best, score), (time.perf_counter() - start) / 60
            if best >= TARGETS[env] or minutes > limit:
                process.kill()
                verdict = (
                    "reached" if best >= TARGETS[env] else f"NOT reached, at best {best:,.0f},"
                )
                when = f"after {minutes:.1f} min and {steps:,.0f} steps"
                print(f"{env} seed {seed} {name:10} {verdict} {when}", flush=True)
                return minutes
    raise SystemExit(f"{name} stopped by itself.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=[*TARGETS])
    parser.add_argument("--peers", required=True, help="a Python that has the peers")
    parser.add_argument("--ours", default="TD7")
    parser.add_argument("--theirs", nargs="*", default=["sbx:SAC", "sbx:TQC", "sb3:SAC"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[10])
    parser.add_argument("--patience", type=float, default=4, help="a peer's time, in units of ours")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    for env in arguments.envs:
        for seed in arguments.seeds:
            ours = race(sys.executable, f"symrl:{arguments.ours}", env, seed, 30)
            for name in arguments.theirs:
                race(arguments.peers, name, env, seed, arguments.patience * ours)


if __name__ == "__main__":
    contestant(*sys.argv[2:]) if sys.argv[1:2] == ["contestant"] else main()
