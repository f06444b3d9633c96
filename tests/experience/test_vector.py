"""Vector environments that are not Gymnasium's own."""

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv

import symrl
from tests.envs import UNIT, small

SAME, NEXT = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP


class Clocks(VectorEnv):
    """Three, cut at 2, 3 and 3 ticks. `tell(ticks, ended)` makes a step's info."""

    def __init__(self, tell, declared, resets=SAME, is_nested=False):
        self.tell, self.resets, self.num_envs = tell, resets, 3
        self.show = (lambda x: {"ticks": x}) if is_nested else (lambda x: x)
        space = gym.spaces.Box(0, 9, (1,))
        self.single_observation_space = gym.spaces.Dict(ticks=space) if is_nested else space
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, 3)
        self.single_action_space = UNIT
        self.action_space = gym.vector.utils.batch_space(UNIT, 3)
        if declared:
            self.metadata = {"autoreset_mode": declared}

    def reset(self, *, seed=None, options=None):
        self.ticks, self.ended = np.zeros((3, 1), np.float32), np.zeros(3, bool)
        return self.show(self.ticks), {}

    def step(self, actions):
        rests = self.ended & (self.resets is NEXT)
        last = (self.ticks + 1) * ~rests[:, None]
        self.ended = last[:, 0] == [2, 3, 3]
        self.ticks = last * ~(self.ended[:, None] & (self.resets is SAME))
        info = self.tell(last, self.ended)
        return self.show(self.ticks), 1.0 * ~rests, np.zeros(3, bool), self.ended, info


def objects(values, ended):
    return np.fromiter((x if y else None for x, y in zip(values, ended, strict=True)), object)


def played(envs, steps=30, name="TD3", **options):
    agent, episodes = small(name, envs, warmup_steps=10**4, n_step=1, **options), []
    agent.train(steps, progress=False, on_episode=lambda _, episode: episodes.append(episode))
    return agent.replay.sample(500), episodes


def older(last, ended):
    infos = objects([{"score": x[0]} for x in last], ended)
    masks = {"_final_observation": ended, "_final_info": ended}
    return {"final_observation": objects(last, ended), "final_info": infos, **masks}


@pytest.mark.parametrize(
    "envs",
    [
        Clocks(lambda x, _: {"final_obs": x, "score": x[:, 0]}, SAME),
        Clocks(lambda x, _: {"final_obs": x, "final_info": {"score": x[:, 0]}}, None),
        Clocks(lambda x, end: {"final_obs": x[end], "score": x[:, 0].tolist()}, SAME),
        Clocks(lambda x, _: {"final_obs": {"ticks": x}, "score": x[:, 0]}, SAME, is_nested=True),
        Clocks(lambda x, _: [{"terminal_observation": y, "score": y[0]} for y in x], None),
        Clocks(older, None),
        Clocks(older, NEXT),
        Clocks(lambda x, _: {"final_obs": x, "score": x[:, 0]}, NEXT, resets=NEXT),
        Clocks(lambda x, _: {"score": x[:, 0]}, None, resets=NEXT),
    ],
)
def test_each_convention_gives_the_true_steps_and_last_infos(envs, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", SAME)  # as making ALE's leaves it
    batch, episodes = played(envs)
    ticks = (symrl.utils.nests.leaves(batch[key])[0][1][:, 0] for key in ("obs", "next_obs"))
    assert {*zip(*ticks, batch["reward"], strict=True)} == {(0, 1, 1), (1, 2, 1), (2, 3, 1)}
    assert {(x["length"], *x["info"].items()) for x in episodes} == {
        (2, ("score", 2)),
        (3, ("score", 3)),
    }


def test_an_info_without_rows_is_every_members():
    envs = Clocks(lambda x, _: {"final_obs": x, "log": {"level": np.float32(7)}}, SAME)
    assert all(episode["info"] == {"log/level": 7} for episode in played(envs)[1])


@pytest.mark.parametrize(
    ("envs", "message"),
    [
        (Clocks(lambda *_: {}, SAME), "final_obs"),
        (Clocks(lambda *_: {}, None), "final_obs.*NEXT_STEP"),
        (Clocks(lambda x, _: {"final_obs": x[:2]}, SAME), "a row for each"),
        (Clocks(lambda *_: {}, "at once"), "autoreset_mode must be"),
    ],
)
def test_a_lost_last_observation_is_refused_at_the_first_end(envs, message):
    with pytest.raises(symrl.InvalidInputError, match=message):
        played(envs, 9)


def test_ales_own_gives_the_same_steps_in_either_mode(monkeypatch):
    monkeypatch.setattr(VectorEnv, "metadata", {})

    def breakout(**options):
        sizes = {"img_height": 20, "img_width": 20, "stack_num": 1, "num_threads": 1}
        options |= {"max_num_frames_per_episode": 40, "noop_max": 0}
        return AtariVectorEnv("breakout", 2, **sizes, **options)

    agent = small("DQN", breakout(), encoder="flat")
    same, later = (agent.record(4, env=breakout(autoreset_mode=x)) for x in (SAME, NEXT))
    assert (later[0]["next_obs"][-1] != later[0]["obs"][0]).any()
    np.testing.assert_equal([*same], [*later])
    assert later.evaluation.info["episode_frame_number"] == 41
    assert "episode_frame_number" not in same.evaluation.info  # it is the next episode's
    with pytest.raises(symrl.InvalidInputError, match="batch_size"):
        agent.evaluate(1, env=breakout(batch_size=1))


@pytest.mark.parametrize("parts", [2, 3])
def test_a_tuple_of_masks_has_a_batch_for_each_part(parts):
    allowed = (np.arange(parts)[:, None] + 2 * np.arange(3)) % 4  # by part and environment
    info, taken = {"action_mask": (*np.eye(4, dtype=bool)[allowed],)}, []

    class Masked(Clocks):
        def reset(self, **options):
            return super().reset(**options)[0], info

        def step(self, actions):
            taken.append(actions)
            return super().step(actions)

    envs = Masked(lambda *_: info, NEXT, NEXT)
    envs.single_action_space = gym.spaces.Tuple([gym.spaces.Discrete(4)] * parts)
    envs.action_space = gym.vector.utils.batch_space(envs.single_action_space, 3)
    small("PPO", envs, action_masks=True, rollout_steps=4).train(12, progress=False)
    np.testing.assert_array_equal(taken[:2], [allowed] * 2)
