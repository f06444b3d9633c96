"""The cost of replay in time and memory, with Pendulum-sized steps: python benchmarks/replay.py"""

import statistics
import timeit
from collections.abc import Callable

import numpy as np
import psutil

from symrl.experience.replay.buffer import ReplayBuffer
from symrl.experience.replay.prioritized import PrioritizedReplayBuffer

SIZES = (100_000, 1_000_000)
ROUNDS = 15
RNG = np.random.default_rng(0)
STEP = {
    "obs": np.ones(3, np.float32),
    "action": np.ones(1, np.float32),
    "reward": 1.0,
    "next_obs": np.ones(3, np.float32),
    "terminated": False,
    "is_last": False,
}
DATA_BYTES = 12 + 4 + 4 + 12 + 1 + 1


def fill(replay: ReplayBuffer) -> ReplayBuffer:
    """Adds as many steps as the replay holds, in episodes of 200."""
    steps = {key: np.array([value] * 10_000) for key, value in STEP.items()}
    steps["is_last"][199::200] = True
    for _ in range(replay.capacity // 10_000):
        replay.extend(steps)
        replay.sample(1)
    return replay


def operations(replay: ReplayBuffer) -> dict[str, Callable[[], object]]:
    errors = RNG.normal(size=(16, 64))

    def block() -> None:
        for _ in range(16):
            replay.add(STEP)
        batch = replay.sample(64, blocks=16)
        if isinstance(replay, PrioritizedReplayBuffer):
            replay.update_priorities(batch["index"], errors)

    return {
        "add": lambda: replay.add(STEP),
        "sample(64, blocks=1)": lambda: replay.sample(64, blocks=1),
        "sample(64, blocks=16)": lambda: replay.sample(64, blocks=16),
        "sample(64, blocks=16, n_step=3)": lambda: replay.sample(64, blocks=16, n_step=3),
        "16 adds, a block, its priorities": block,
    }


def microseconds(operation: Callable[[], object]) -> float:
    return timeit.timeit(operation, number=50) / 50 * 1e6


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def report(kind: type[ReplayBuffer], data_bytes: int) -> list[ReplayBuffer]:
    small = fill(kind(SIZES[0]))
    start = resident_mb()
    large = kind(SIZES[1])
    large.reserve(STEP)
    memory = [resident_mb() - start]
    for _ in range(2):
        fill(large)
        memory.append(resident_mb() - start)

    print(f"\n{kind.__name__:36}{SIZES[0]:>12,}{SIZES[1]:>12,}   ratio")
    for name, on_small in operations(small).items():
        on_large = operations(large)[name]
        # Alternating lets both sizes see the same noise.
        pairs = [(microseconds(on_small), microseconds(on_large)) for _ in range(ROUNDS)]
        costs = "".join(f"{statistics.median(side):9.1f} us" for side in zip(*pairs, strict=True))
        print(f"  {name:34}{costs}{statistics.median(b / a for a, b in pairs):8.2f}")
    per_step = large.nbytes / len(large)
    print(f"  {per_step:.1f} bytes a step for {data_bytes} of data: {per_step / data_bytes:.2f}x")
    print("  resident MB: {:.1f} empty, {:.1f} full, {:.1f} after a second lap".format(*memory))
    return [small, large]


if __name__ == "__main__":
    # Kept alive, so that the second report cannot reuse memory that the first one freed.
    replays = report(ReplayBuffer, DATA_BYTES)
    report(PrioritizedReplayBuffer, DATA_BYTES + 4)  # Each step has a float32 priority too.
