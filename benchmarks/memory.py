"""Resident memory while agents are built and dropped, and while one trains on a full replay."""

import gc

import psutil

import symrl

SETTINGS = {"hidden": (64, 64), "batch_size": 64, "warmup_steps": 16, "replay_capacity": 2000}


def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def main():
    for count in range(1, 101):
        agent = symrl.DDPG("Pendulum-v1", seed=count, **SETTINGS).train(32, progress=False)
        if count in (1, 10, 40, 70, 100):
            print(f"{count:3} agents built, all but one dropped: {megabytes():.0f} MB", flush=True)
    for _ in range(4):
        agent.train(4000, progress=False)
        print(f"{agent.steps:6,} steps into a replay of 2,000: {megabytes():.1f} MB", flush=True)


if __name__ == "__main__":
    main()
