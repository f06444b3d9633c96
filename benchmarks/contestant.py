"""One library in a process of its own, which `speed.py` drives by lines of JSON.

Usage: contestant.py LIBRARY [CORES]
"""

import functools
import json
import os
import sys
import time

LIBRARY = sys.argv[1]
if len(sys.argv) > 2:  # before any library sizes its thread pool
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[2])])
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = sys.argv[2]

import gymnasium as gym  # noqa: E402
import numpy as np  # noqa: E402
from gymnasium.envs.classic_control import PendulumEnv  # noqa: E402

WARMUP = 512

# RLtools takes only actions in [-1, 1], so both sides of its race play this.
gym.register(
    "UnitPendulum-v1",
    lambda: gym.wrappers.RescaleAction(PendulumEnv(), np.float32(-1), np.float32(1)),
    max_episode_steps=200,
    order_enforce=False,
    disable_env_checker=True,
)
ROLLOUTS = {"n_envs": 8, "rollout_steps": 128, "batch_size": 256, "epochs": 4}
MANY = {"n_envs": 64, "rollout_steps": 32, "batch_size": 512, "epochs": 4}
THEIR_ROLLOUTS = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "seed": 0}


def pong():
    env = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


class Symrl:
    def __init__(self):
        import symrl
        import symrl.agents

        self.symrl = symrl

    def off_policy(self, algorithm, env, width, batch, block):
        self.agent = agent = getattr(self.symrl, algorithm)(
            env,
            hidden=(width, width),
            batch_size=batch,
            update_every=block,
            updates_per_step=1,
            warmup_steps=WARMUP,
            replay_recency=0,
            n_step=1,
            layer_norm=False,
            critic_activation="relu",
            normalize_observations=False,
            **({} if algorithm == "SAC" else {"exploration_noise": 0.1, "saturation_penalty": 0}),
        )
        return lambda steps: agent.train(steps, progress=False)

    def dqn(self, block):
        plain = {"n_step": 1, "dueling": False, "normalize_observations": False}
        plain |= {"replay_priority": 0, "policy_lr": 1e-4}
        sizes = {"hidden": (64, 64), "batch_size": 64, "update_every": block, "updates_per_step": 1}
        agent = self.symrl.DQN("CartPole-v1", warmup_steps=WARMUP, epsilon=0.05, **plain, **sizes)
        return lambda steps: agent.train(steps, progress=False)

    def ppo(self):
        self.agent = agent = self.symrl.PPO("CartPole-v1", hidden=(64, 64), **ROLLOUTS)
        return lambda steps: agent.train(steps, progress=False)

    def many(self, env):
        """On CartPole, without the normalisers that rejax leaves off."""
        plain = {"normalize_observations": False, "normalize_rewards": False}
        sizes = MANY | plain if "CartPole" in env else MANY
        agent = self.symrl.PPO(env, hidden=(64, 64), **sizes)
        return lambda steps: agent.train(steps, progress=False)

    def recurrent(self):
        sizes = {"memory": "lstm", "memory_size": 64, "hidden": (64,)}
        plain = {"normalize_observations": False, "normalize_rewards": False}
        agent = self.symrl.PPO("CartPole-v1", **sizes, **plain, **ROLLOUTS)
        return lambda steps: agent.train(steps, progress=False)

    def pixels(self):
        agent = self.symrl.PPO(pong, **ROLLOUTS)
        return lambda steps: agent.train(steps, progress=False)

    def acting(self):
        policy = self.symrl.DeterministicMLPPolicy(gym.make("Pendulum-v1"), hidden=(256, 256))
        return _repeatedly(policy.get_action)

    def outside(self):
        policy = self.symrl.DeterministicMLPPolicy(gym.make("Pendulum-v1"), hidden=(64, 64))
        policy.define_exe(self.symrl.Adam(1e-3))
        obs = np.random.default_rng(0).standard_normal((64, 3), np.float32)

        def run(calls):
            for _ in range(calls):
                policy.update_params(policy.get_actions(obs) - 0.5)

        return run


class Bound(Symrl):
    """What no loop could beat: the environment's own steps, and the updates' bare machine code."""

    def off_policy(self, algorithm, env, width, batch, block):
        super().off_policy(algorithm, env, width, batch, block)(WARMUP + 2 * block)
        return self._bare(env, self.agent._step, block)

    def ppo(self):
        super().ppo()(2048)
        return self._bare("CartPole-v1", self.agent._minibatches, 1024)

    def _bare(self, name, update, period):
        from symrl.compiler.backends.native.sequences import Sequence

        plan, env = update._latest, gym.make(name)
        env = gym.wrappers.TimeLimit(env.unwrapped, gym.spec(name).max_episode_steps)
        learn = Sequence(plan.backend.commands(plan.capacity)[:1]).run
        actions = [env.action_space.sample() for _ in range(period)]
        env.reset(seed=0)

        def run(steps):
            for step in range(steps):
                _, _, terminated, truncated, _ = env.step(actions[step % period])
                if terminated or truncated:
                    env.reset()
                if step % period == 0:
                    learn()

        return run


class Gymnasium(Symrl):
    """symrl on the task that a twin copies."""

    def many(self, env):
        return super().many(env.removeprefix("symrl/"))


class Parts(Symrl):
    """DDPG as a user's script makes it from the public parts."""

    def off_policy(self, algorithm, env, width, batch, block):
        sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "examples"))
        from ddpg_from_parts import make_ddpg

        return make_ddpg(gym.make(env), (width, width), batch, block, WARMUP)[1]


class Numpy:
    def acting(self):
        """Pendulum's policy as one would write it by hand, without any checks."""
        rng = np.random.default_rng(0)
        shapes = [(3, 256), (256,), (256, 256), (256,), (256, 1), (1,)]
        w1, b1, w2, b2, w3, b3 = (0.1 * rng.standard_normal(s, np.float32) for s in shapes)

        def act(obs):
            hidden = np.maximum(np.maximum(obs @ w1 + b1, 0) @ w2 + b2, 0)
            return 2 * np.tanh(hidden @ w3 + b3)

        return _repeatedly(act)


class Peer:
    def __init__(self):
        self.library = __import__({"sb3": "stable_baselines3", "sbx": "sbx"}[LIBRARY])

    def off_policy(self, algorithm, env, width, batch, block):
        from stable_baselines3.common.noise import NormalActionNoise

        shape = gym.make(env).action_space.shape
        noise = NormalActionNoise(np.zeros(shape), np.full(shape, 0.1))
        model = getattr(self.library, algorithm)(
            "MlpPolicy",
            env,
            policy_kwargs={"net_arch": [width, width]},
            batch_size=batch,
            train_freq=block,
            gradient_steps=block,
            learning_starts=WARMUP,
            learning_rate=1e-3,
            action_noise=None if algorithm == "SAC" else noise,
            seed=0,
        )
        return lambda steps: model.learn(steps, reset_num_timesteps=False)

    def dqn(self, block):
        """Theirs has no double Q, and so one pass fewer."""
        model = self.library.DQN(
            "MlpPolicy",
            "CartPole-v1",
            policy_kwargs={"net_arch": [64, 64]},
            batch_size=64,
            train_freq=block,
            gradient_steps=block,
            learning_starts=WARMUP,
            exploration_initial_eps=0.05,
            exploration_final_eps=0.05,
            seed=0,
        )
        return lambda steps: model.learn(steps, reset_num_timesteps=False)

    def ppo(self):
        from stable_baselines3.common.env_util import make_vec_env

        model = self.library.PPO(
            "MlpPolicy",
            make_vec_env("CartPole-v1", 8),
            policy_kwargs={"net_arch": [64, 64]},
            **THEIR_ROLLOUTS,
        )
        return lambda steps: model.learn(steps, reset_num_timesteps=False)

    def recurrent(self):
        """With one LSTM for policy and critic, as ours has; its default of two is slower."""
        from sb3_contrib import RecurrentPPO
        from stable_baselines3.common.env_util import make_vec_env

        sizes = {"lstm_hidden_size": 64, "net_arch": [64]}
        model = RecurrentPPO(
            "MlpLstmPolicy",
            make_vec_env("CartPole-v1", 8),
            policy_kwargs=sizes | {"shared_lstm": True, "enable_critic_lstm": False},
            **THEIR_ROLLOUTS,
        )
        return lambda steps: model.learn(steps, reset_num_timesteps=False)

    def pixels(self):
        from stable_baselines3.common.env_util import make_vec_env

        model = self.library.PPO("CnnPolicy", make_vec_env(pong, 8), **THEIR_ROLLOUTS)
        return lambda steps: model.learn(steps, reset_num_timesteps=False)

    def acting(self):
        model = self.library.DDPG(
            "MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [256, 256]}
        )
        return _repeatedly(lambda obs: model.predict(obs, deterministic=True))


class Rejax:
    """On gymnax's tasks, with its whole loop compiled."""

    def __init__(self):
        import jax
        import rejax

        self.jax, self.rejax = jax, rejax

    def off_policy(self, algorithm, env, width, batch, block):
        """It copies its replay at every step on a CPU, so it gets a small one."""
        names = ("actor_kwargs", "critic_kwargs") if algorithm == "TD3" else ()
        networks = {name: {"activation": "relu"} for name in names}
        made = getattr(self.rejax, algorithm).create(
            env="Pendulum-v1", batch_size=batch, buffer_size=2048, fill_buffer=WARMUP, **networks
        )
        return self._loop(made, 2 if algorithm == "TD3" else 1)

    def many(self, env):
        made = self.rejax.PPO.create(
            env="CartPole-v1",
            num_envs=64,
            num_steps=32,
            num_minibatches=4,
            num_epochs=4,
            agent_kwargs={"activation": "tanh"},
        )
        return self._loop(made, 2048)

    def _loop(self, made, steps_at_once):
        jax = self.jax
        state = made.init_state(jax.random.PRNGKey(0))

        @functools.partial(jax.jit, donate_argnums=0)
        def train(state, rounds):
            return jax.lax.fori_loop(0, rounds, lambda _, x: made.train_iteration(x), state)

        def run(steps):
            nonlocal state
            state = jax.block_until_ready(train(state, steps // steps_at_once))

        # Its first state has Python numbers and shared arrays, which later ones have not.
        state = jax.tree.map(jax.numpy.copy, jax.jit(made.train_iteration)(state))
        return run


class RLtools:
    def __init__(self):
        import rltools

        self.rltools = rltools

    def off_policy(self, algorithm, env, width, batch, block):
        """Its defaults are the plain algorithm: two hidden layers, and an update at each step."""
        self.module = getattr(self.rltools, algorithm)(
            lambda: gym.make(env),
            enable_evaluation=False,
            interface_name=f"symrl_bench_{os.environ['MKL_NUM_THREADS']}",
            ACTOR_HIDDEN_DIM=width,
            CRITIC_HIDDEN_DIM=width,
            ACTOR_BATCH_SIZE=batch,
            CRITIC_BATCH_SIZE=batch,
            N_WARMUP_STEPS=WARMUP,
            STEP_LIMIT=1_000_000,
        )
        step = self.module.State(0).step

        def run(steps):
            for _ in range(steps):
                step()

        return run


def _repeatedly(act):
    obs = np.array([0.6, 0.8, -1.5], np.float32)

    def run(calls):
        for _ in range(calls):
            act(obs)

    return run


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print, from C++ too
    library = run = None
    for line in sys.stdin:
        request, start = json.loads(line), time.perf_counter()
        if library is None:
            kinds = {
                "symrl": Symrl,
                "parts": Parts,
                "numpy": Numpy,
                "bound": Bound,
                "rltools": RLtools,
                "rejax": Rejax,
                "gymnasium": Gymnasium,
            }
            library = kinds.get(LIBRARY, Peer)()
        elif "case" in request:
            run = getattr(library, request["case"])(**request["settings"])
        else:
            run(request["steps"])
        print(time.perf_counter() - start, file=answers, flush=True)


if __name__ == "__main__":
    main()
