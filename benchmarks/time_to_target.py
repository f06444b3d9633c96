"""Seconds from launch until an evaluation reaches a target, each library at its own defaults.

Every run is a fresh process, so imports and compilation count. Both sides stop at the same steps
to play the same greedy episodes, and that time counts too. Run it on an idle machine.
"""

import argparse
import subprocess
import sys
import time

# environment -> the target, the steps between evaluations, and their episodes
TASKS = {"Pendulum-v1": (-200, 1000, 10), "HalfCheetah-v5": (4000, 5000, 1)}


def make(library, algorithm, env, seed):
    """Functions that train for some steps, and that give the greedy action."""
    if library == "symrl":
        import symrl

        agent = getattr(symrl, algorithm)(env, seed=seed)
        return lambda steps: agent.train(steps, progress=False), agent.predict
    import sbx

    model = getattr(sbx, algorithm)("MlpPolicy", env, seed=seed)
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
    env, (_, period, episodes), steps = gym.make(env_id), TASKS[env_id], 0
    while True:
        train(period)
        steps += period
        print(steps, score(env, act, episodes), flush=True)


def race(python, library, algorithm, env, seed, limit):
    start, best = time.perf_counter(), -float("inf")
    command = [python, __file__, "contestant", library, algorithm, env, str(seed)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            steps, score = map(float, line.split())
            best, seconds = max(best, score), time.perf_counter() - start
            if best >= TASKS[env][0] or seconds > limit:
                process.kill()
                verdict = "reached" if best >= TASKS[env][0] else "NOT reached"
                return f"{verdict} after {seconds:.0f} s and {steps:,.0f} steps; best {best:,.0f}"
    raise SystemExit(f"{library} stopped by itself.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", choices=TASKS)
    parser.add_argument("--peers", required=True, help="a Python that has sbx-rl")
    parser.add_argument("--algorithms", nargs="+", default=["DDPG", "SAC"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--limit", type=float, default=3600, help="seconds before a run is ended")
    arguments = parser.parse_args()
    for algorithm in arguments.algorithms:
        for seed in arguments.seeds:
            for library, python in {"symrl": sys.executable, "sbx": arguments.peers}.items():
                result = race(python, library, algorithm, arguments.env, seed, arguments.limit)
                print(f"{algorithm} seed {seed} {library:5} {result}", flush=True)


if __name__ == "__main__":
    contestant(*sys.argv[2:]) if sys.argv[1:2] == ["contestant"] else main()
