"""Figures of graph environments that are no steady rate. Run it on an idle machine."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

# rejax's own settings for CartPole, in one compiled chunk that repeats until the target is met.
REJAX = """
import sys, jax, rejax
ppo = rejax.PPO.create(
    env="CartPole-v1", agent_kwargs={"activation": "tanh"}, num_envs=5, num_steps=100,
    num_epochs=5, num_minibatches=5, learning_rate=7.5e-4, max_grad_norm=0.5, ent_coef=0.01,
)

@jax.jit
def chunk(state):
    state = jax.lax.fori_loop(0, 10, lambda _, x: ppo.train_iteration(x), state)
    act = ppo.make_act(state)
    return state, rejax.evaluate.evaluate(act, state.rng, ppo.env, ppo.env_params, 10, 500)[1]

state = ppo.init_state(jax.random.PRNGKey(int(sys.argv[1])))
state = jax.tree.map(lambda x: jax.numpy.array(x, jax.numpy.asarray(x).dtype), state)
for _ in range(400):
    state, returns = chunk(state)
    if returns.mean() >= 475:
        break
else:
    sys.exit("It did not reach the target.")
"""


def seconds_of(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return round(time.perf_counter() - start, 1)


def launches(peers, seeds):
    print("Seconds from launch to a return of 475 on CartPole")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            train = f"train ppo symrl/CartPole-v1 --steps 2e6 --target-return 475 --seed {seed}"
            ours = seconds_of([sys.executable, "-m", "symrl", *train.split(), "--out", folder])
        print(f"  seed {seed}: symrl {ours}, rejax {seconds_of([peers, '-c', REJAX, str(seed)])}")


def swing_ups(seeds):
    import symrl.agents

    warnings.filterwarnings("ignore", "This .* has made no update yet")
    print("Seconds of training to a greedy return of -170 on Pendulum, and of compiling before it")
    for name, period in {"SHAC": 4000, "DDPG": 500, "TD3": 500, "SAC": 500, "PPO": 8192}.items():
        training, compiling = [], []
        for seed in seeds:
            start = time.perf_counter()
            agent = getattr(symrl, name)("symrl/Pendulum-v1", seed=seed)
            assert agent.loop == "native"
            compiling.append(time.perf_counter() - start)
            training.append(0.0)
            while agent.evaluate(10).mean < -170 and training[-1] < 20:
                start = time.perf_counter()
                agent.train(period, progress=False)
                training[-1] += time.perf_counter() - start
        shown = ", ".join(f"{x:.2f}" for x in training)
        medians = [statistics.median(x) for x in (training, compiling)]
        print(f"  {name:4} {medians[0]:.2f} ({shown}), {medians[1]:.1f}")


def copies():
    import symrl

    print("Microseconds a step of PPO on CartPole, with 32 steps of each copy and batches of 512")
    sizes = {"rollout_steps": 32, "batch_size": 512, "epochs": 4}
    agents = {n: symrl.PPO("symrl/CartPole-v1", n_envs=n, **sizes) for n in (64, 512, 4096)}
    times = {n: [] for n in agents}
    for _ in range(5):
        for count, agent in agents.items():
            start = time.perf_counter()
            agent.train(2**18, progress=False)
            times[count].append((time.perf_counter() - start) / 2**18 * 1e6)
    for count, values in times.items():
        print(f"  {count:5} copies: {statistics.median(values[1:]):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has rejax")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    arguments = parser.parse_args()
    launches(arguments.peers, arguments.seeds)
    swing_ups(arguments.seeds)
    copies()


if __name__ == "__main__":
    main()
