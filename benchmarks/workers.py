"""How collection scales with Ray workers, and what a step costs the learner.

The simulator waits 10 ms a step. Run it on an idle machine.
"""

import statistics
import time

import gymnasium as gym

import symrl

WAIT = 0.010


class Slow(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))

    def step(self, action):
        time.sleep(WAIT)
        return super().step(action)


def rates(agents, steps_each, rounds=5):
    """For each agent, its steps/s in every round. They take turns."""
    found = {workers: [] for workers in agents}
    for _ in range(rounds):
        for workers, agent in agents.items():
            agent.train(16 * workers, progress=False)  # uses up the block collected meanwhile
            start = time.perf_counter()
            agent.train(steps_each * workers, progress=False)
            found[workers].append(steps_each * workers / (time.perf_counter() - start))
    return found


def scaling(title, make):
    agents = {workers: make(workers) for workers in (1, 8)}
    for workers, agent in agents.items():
        agent.train(128 * workers, progress=False)  # starts the workers, and compiles
    found = rates(agents, 128)
    ratios = [many / one for one, many in zip(found[1], found[8], strict=True)]
    print(
        f"{title:24} 1 worker {statistics.median(found[1]):4.0f}/s, "
        f"8 workers {statistics.median(found[8]):4.0f}/s: {statistics.median(ratios):.1f}x "
        f"({min(ratios):.1f}-{max(ratios):.1f})"
    )
    for agent in agents.values():
        agent.close()


def learner_cost(title, make):
    """The learner's CPU time for each step, over all its threads."""
    with make(8) as agent:
        agent.train(1024, progress=False)
        start = time.process_time()
        agent.train(4096, progress=False)
        print(f"{title:24} {(time.process_time() - start) / 4096 * 1e3:.2f} ms of CPU a step")


def main():
    cases = {
        "DDPG, collecting only": lambda n: symrl.DDPG(
            Slow, workers=n, warmup="policy", updates_per_step=0
        ),
        "DDPG, learning": lambda n: symrl.DDPG(
            Slow, workers=n, warmup_steps=0, critic_activation="relu", saturation_penalty=0
        ),
        "PPO, learning": lambda n: symrl.PPO(Slow, workers=n, rollout_steps=128),
    }
    for title, make in cases.items():
        scaling(title, make)
    for title, make in cases.items():
        learner_cost(title, make)


if __name__ == "__main__":
    main()
