"""What a stored agent shows through its public interface, whatever numbers its seed gives.

A release records these, and the tests ask for them again. Each may change the agent it is given.
"""

import numpy as np

import symrl
from tests.stored import own

QUIET = {"progress": False}


def load(path, kind=symrl):
    return kind.load(path, **{"noise": own.Wave()} if path.name == "own-noise" else {})


def parts(agent):
    """Its networks and their targets."""
    named = ((name, part) for name, part in vars(agent).items() if name[0] != "_")
    return {name: part for name, part in named if hasattr(part, "get_parameters_flat")}


def columns(batch, keys):
    """One row of numbers for each row of the batch."""
    leaves = []
    for value in (batch[key] for key in keys if key in batch):
        leaves += [value[key] for key in sorted(value)] if isinstance(value, dict) else [value]
    return np.hstack([np.reshape(leaf, (len(leaf), -1)).astype(np.float32) for leaf in leaves])


def distinct(rows):
    return np.array(sorted(map(tuple, {row.tobytes(): row for row in rows + 0}.values())))


def drawn(agent, keys, n_step):
    """The distinct rows of so many draws that none is left out."""
    is_large = np.prod(agent.spec.observation_space.shape or 1) > 1000
    batch = agent.replay.sample(1000 if is_large else 30_000, gamma=0.5, n_step=n_step)
    return distinct(columns(batch, keys))


def counters(path):
    agent = load(path)
    own_number = getattr(agent, "notes", 0)
    return {"counts": [agent.steps, agent.updates, own_number], "scale": agent.reward_scale}


def weights(path):
    return {name: part.get_parameters_flat() for name, part in parts(load(path)).items()}


def greedy_actions(path):
    """These pass through the normaliser, any wrappers' statistics, the masks and the memory."""
    return {"action": load(path).record(1)["action"]}


def outputs(path):
    """Of a batch, and a distribution where there is one, as it tells more than its best choice."""
    agent = load(path)
    episode = agent.record(1)[0]
    mask = {"mask": episode["action_mask"]} if "action_mask" in episode else {}
    found = {"action": agent.predict(episode["obs"], **mask)}
    if isinstance(agent, symrl.PPO):
        found["pdist"] = agent.policy.get_pdist(episode["obs"])
    return found


def optimizers(path):
    """How far one gradient moves each part, which its moments, count and rate decide."""
    found = {}
    for name, part in parts(load(path)).items():
        if part.updater is not None:
            before = np.array(part.get_parameters_flat())
            grads = {key: np.full(np.shape(part.params[key]), 0.01) for key in part.params}
            part.updater.apply(grads, part.params)
            found[name] = 100 * (part.get_parameters_flat() - before)
    return found


def replay(path):
    """`weight` tells each step's priority, relative to the lowest."""
    agent = load(path)
    keys = ["obs", "action", "next_obs", "action_mask", "next_action_mask", "double", "toll"]
    keys += ["discount", "reward", "weight"]
    return {f"{n}-step": drawn(agent, keys, n) for n in (1, 3)}


def next_step(path):
    """Each environment goes on in its episode."""
    agent, seen = load(path), {}

    def note(agent, step):
        seen[step["env"]] = step

    agent.train(agent.config.n_envs, on_step=note, **QUIET)
    keys = ["obs", "reward", "truncated"] + ["action"] * path.name.startswith("own")
    return {key: [seen[env][key] for env in sorted(seen)] for key in keys}


def replay_after_a_step(path):
    """Returns reach across the save, and steps that were held back arrive."""
    agent = load(path)
    agent.train(agent.config.n_envs, **QUIET)
    return {"3-step": drawn(agent, ["obs", "discount", "reward"], 3)}


def rollout(path):
    """What the next update sees, when one more step of each environment has filled the rollout."""
    seen = []

    class Watched(symrl.PPO):
        def update(self, ctx, batch):
            if hasattr(batch["obs"], "numpy"):
                seen.append(np.hstack([batch[key].numpy() for key in ("obs", "pdist")]))
            return super().update(ctx, batch)

    agent = load(path, Watched)
    with symrl.eager():
        agent.train(agent.config.n_envs, **QUIET)
    rows = np.vstack(seen)
    return {"rows": rows[np.lexsort(rows.round(3).T[::-1])]}


def schedules(path):
    agent = load(path).train(8, **QUIET)
    return {"rate": 100 * agent.policy.updater.optimizer.learning_rate}


def levels(path):
    """The environments' own state and what was set on them, after a further step of each."""
    agent = load(path)
    envs = agent.train(agent.config.n_envs, **QUIET).training_envs
    return {name: envs.get_attr(name) for name in ("level", "length", "count")}


def graph_state(path):
    """Each copy of a graph environment goes on in its episode."""
    agent, seen = load(path), []
    agent.train(agent.config.n_envs, on_step=lambda agent, step: seen.append(step["obs"]), **QUIET)
    return {"obs": seen}


_ALL = [counters, weights, greedy_actions, optimizers]
_OFF_POLICY = [*_ALL, outputs, replay]
FACTS = {
    "xqc": _OFF_POLICY,
    "masks-and-priorities": [*_OFF_POLICY, next_step],
    "hindsight": _OFF_POLICY,
    "lstm": [*_ALL, next_step, rollout],
    "frames": [*_OFF_POLICY, next_step],
    "convolutions": [*_ALL, outputs],
    "wrappers-sac": [weights, greedy_actions, optimizers],
    "wrappers-ppo": [weights, greedy_actions, optimizers],
    "normalizers": _OFF_POLICY,
    "schedules": [*_ALL, outputs, schedules],
    "fitted": _OFF_POLICY,
    "own-agent": [*_OFF_POLICY, next_step],
    "own-noise": [*_OFF_POLICY, next_step],
    "smoothing": [*_OFF_POLICY, replay_after_a_step],
    "mid-episode": [*_OFF_POLICY, next_step, replay_after_a_step],
    "mid-rollout": [*_ALL, outputs, next_step, rollout],
    "run": _OFF_POLICY,
    "run/best": [*_ALL, outputs],
}
RELEASES = {"0.2": FACTS}
RELEASES["0.3"] = FACTS | {
    "td7": _OFF_POLICY,
    "tqc": _OFF_POLICY,
    "controller": [*_ALL, levels],
    "graph": [counters, weights, optimizers, graph_state],
}
SEARCH = (
    "sweep pgpe StoredWalk-v0 --steps 14 --range policy-lr log 0.01 1 --range covariance choice "
    "fixed diagonal --eval-episodes 1 --out search"
)
SWEEP = (
    "sweep ppo StoredWalk-v0 --steps 48 --seeds 2 --grid gamma 0.9 0.99 --hidden 4 --epochs 1 "
    "--rollout-steps 16 --batch-size 16 --eval-every 16 --eval-episodes 1 --checkpoint-every 16 "
    "--env-kwargs length=5 --out sweep"
)
