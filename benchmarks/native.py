"""The native back end on its own: its share of the CPU's peak, compiling, and sharing the cores."""

import ctypes
import multiprocessing
import statistics
import time

from speed import spread

import symrl
from symrl.compiler.backends.native.code import Code, Variable
from symrl.compiler.backends.native.target import host

# DDPG's products on HalfCheetah (17 inputs, 6 actions) at width and batch 256, in multiply-adds.
_POLICY, _CRITIC = 17 * 256 + 256 * 256 + 256 * 6, 23 * 256 + 256 * 256 + 256
_DDPG_PRODUCTS = 256 * ((4 * _POLICY - 17 * 256) + (6 * _CRITIC - 23 * 256 - 17 * 256))


def wide_ddpg(**options):
    agent = symrl.DDPG(
        "HalfCheetah-v5",
        hidden=(256, 256),
        batch_size=256,
        warmup_steps=512,
        critic_activation="relu",
        saturation_penalty=0,
        normalize_observations=False,
        **options,
    )
    return agent.train(576, progress=False)


def seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def multiply_adds():
    """A function that times one core's multiply-adds a second, on registers alone."""
    target, code, chains, turns = host(), Code("ptr"), 12, 20_000_000
    (memory,) = code.parameters
    vectors = [memory.moved("float", i).load("float", target.lanes) for i in range(chains + 1)]
    sums = [Variable(vector) for vector in vectors[1:]]
    with code.loop(turns):
        for total in sums:
            total.set(vectors[0].intrinsic("fmuladd", vectors[0], total.get()))
    for i, total in enumerate(sums):
        memory.moved("float", i * target.lanes).store(total.get())
    engine = target.load(f"define void @peak{code.text()}\n{target.attributes}")

    def rate():
        loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("peak"))
        return chains * turns * target.lanes / seconds(loop, (ctypes.c_float * 256)())

    return rate


def share_of_peak():
    agent, peak = wide_ddpg(threads=1, update_every=16), multiply_adds()
    batch = agent.replay.sample(256, blocks=16)
    peaks, updates, steps = [], [], []
    for _ in range(15):
        peaks.append(peak())
        updates.append(16 * _DDPG_PRODUCTS / seconds(agent._step, batch) / peaks[-1])
        steps.append(32 * _DDPG_PRODUCTS / seconds(agent.train, 32, progress=False) / peaks[-1])
    print(f"One core's peak: {2e-9 * statistics.median(peaks):.0f} GFLOPS")
    print(f"DDPG at width 256 on one thread, the update alone: {spread(updates, '.0%')} of it")
    print(f"  with the environment, acting and the replay: {spread(steps, '.0%')}")


def compiling():
    for name in ("DDPG", "TD3", "SAC", "PPO"):
        agents = [getattr(symrl, name)("HalfCheetah-v5", seed=seed) for seed in range(3)]
        times = [seconds(getattr, agent, "backend") for agent in agents]
        print(f"Tracing and compiling {name}'s steps: {spread(times, '.2f')} s")


def trainee(connection):
    agents = {threads: wide_ddpg(threads=threads) for threads in (1, None)}
    while (request := connection.recv()) is not None:
        connection.send(960 / seconds(agents[request["threads"]].train, 960, progress=False))


def two_at_once():
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    for _, far in pipes:
        context.Process(target=trainee, args=(far,)).start()

    def slowest(count, threads):
        for near, _ in pipes[:count]:
            near.send({"threads": threads})
        return min(near.recv() for near, _ in pipes[:count])

    slowest(2, 1)
    rounds = [(slowest(1, 1), slowest(2, 1), slowest(2, None), slowest(1, None)) for _ in range(5)]
    for near, _ in pipes:
        near.send(None)
    for words, ratios in {
        "two at once, over one alone with threads=1": [r[2] / r[0] for r in rounds],
        "two at once, over two at once with threads=1": [r[2] / r[1] for r in rounds],
        "one alone, over one alone with threads=1": [r[3] / r[0] for r in rounds],
    }.items():
        print(f"Default threads, {words}: {spread(ratios, '.2f')}")


def idle():
    agent = wide_ddpg()
    time.sleep(0.1)
    start = time.process_time()
    time.sleep(2)
    print(f"An idle {type(agent).__name__} uses {(time.process_time() - start) / 2:.2%} of a core")


if __name__ == "__main__":
    import sys

    for part in (share_of_peak, compiling, two_at_once, idle):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
