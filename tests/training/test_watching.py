import base64

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image, ImageSequence

import symrl
from symrl.training import video_files
from tests.envs import UNIT, AnySpaces, Choosy, small

SHORT = {"env_kwargs": {"max_episode_steps": 3}}


def frames_of(path):
    with Image.open(path) as gif:
        return [
            (np.array(x.convert("RGB")), x.info["duration"]) for x in ImageSequence.Iterator(gif)
        ]


@pytest.mark.parametrize("fps", [4, 30, 50, 125])
def test_a_gif_keeps_its_pixels_and_its_pace(fps, tmp_path):
    frames = np.zeros((50, 9, 60, 3), np.uint8)
    for i in range(50):
        frames[i, 2:5, i // 2 * 2] = 200, i // 2, 7  # each picture comes twice
    with video_files.writing(tmp_path / "v.gif", fps) as write:
        for frame in frames:
            write(frame)
    written, delays = zip(*frames_of(tmp_path / "v.gif"), strict=True)
    assert min(delays) >= 20 and sum(delays) == pytest.approx(50_000 / fps, abs=15)
    if fps <= 50:
        np.testing.assert_array_equal(written, frames)


def test_a_film_is_of_the_recorded_episodes_and_under_the_wrappers(tmp_path):
    agent = small("PGPE", "Pendulum-v1", wrappers=["FrameStackObservation(2)"], **SHORT)
    recording = agent.record(2, seed=4, video=tmp_path / "new/v.GIF")
    np.testing.assert_array_equal(recording["obs"], agent.record(2, seed=4)["obs"])
    frames = [frame for frame, _ in frames_of(recording.video)]
    assert len(frames) == 8 and (frames[0] != frames[4]).any()
    assert base64.b64encode(recording.video.read_bytes()).decode() in recording._repr_html_()
    assert agent.record(1, video=tmp_path / "v.mp4")._repr_html_().startswith("<video")
    assert agent.record(1)._repr_html_() is None


@pytest.mark.parametrize("is_function", [False, True])
def test_an_environment_of_ones_own_must_render_arrays(is_function, tmp_path):
    def own(**mode):
        make = lambda: gym.make("Pendulum-v1", max_episode_steps=3, **mode)  # noqa: E731
        return make if is_function else make()

    agent = small("PGPE", "Pendulum-v1")
    with pytest.raises(symrl.InvalidInputError, match="rgb_array"):
        agent.record(1, env=own(), video=tmp_path / "v.gif")
    assert not list(tmp_path.iterdir())
    agent.record(1, env=own(render_mode="rgb_array"), video=tmp_path / "v.gif")
    assert len(frames_of(tmp_path / "v.gif")) == 4


@pytest.mark.parametrize("name", ["SAC", "XQC", "DQN", "PPO", "PGPE"])
def test_the_picture_has_the_critics_estimate_in_the_unit_of_the_rewards(name, tmp_path):
    env = "CartPole-v1" if name == "DQN" else "Pendulum-v1"
    agent = small(name, env, gamma=0.5, normalize_rewards=True, **SHORT).train(32, progress=False)
    picture, (episode,) = symrl.plots.episodes(agent, tmp_path / "e.png"), agent.record(1)
    followed, *estimate = (line.get_ydata() for line in picture.figure.axes[3].lines)
    a, b, c = episode["reward"]
    assert followed == pytest.approx([a + b / 2 + c / 4, b + c / 2, c])
    assert picture._repr_png_()[:4] == picture.path.read_bytes()[:4] == b"\x89PNG"
    obs, action = episode["obs"], episode["action"]
    expected = {
        "PGPE": list,
        "PPO": lambda: [agent.critic.get_values(obs)],
        "DQN": lambda: [agent.policy.get_logits(obs).max(axis=1)],
    }.get(name, lambda: [agent.critic.get_qvals(obs, action)])()
    assert agent.reward_scale != 1
    np.testing.assert_allclose(estimate, np.multiply(expected, agent.reward_scale), rtol=1e-5)


def test_a_critic_with_a_memory_is_given_the_past():
    agent = small("PPO", lambda: Choosy("info"), memory="gru", action_masks=True)
    (episode,) = agent.train(32, progress=False).record(1)
    steps = len(episode["action"])
    whole = agent.policy.distribution(
        episode["obs"],
        mask=episode["action_mask"],
        state=np.zeros((steps, agent.policy.graph.state_size)),
        follows=np.arange(steps)[:, None] > 0,
    )
    expected = agent.critic.of(whole) * agent.reward_scale
    np.testing.assert_allclose(agent.critic_values(episode), expected, atol=1e-5)


def test_every_kind_of_leaf_is_drawn_and_its_name_stays_text(tmp_path):
    space = spaces.Dict(
        {
            "$eye_{$": spaces.Box(0, 255, (24, 24, 3), np.uint8),
            "Action": spaces.Box(-1, 1, (20,)),
            "gear": spaces.Discrete(3),
        }
    )
    agent = small("PPO", lambda: AnySpaces(space, UNIT))
    figure = symrl.plots.episodes(agent, tmp_path / "e.svg").figure
    labels = [axes.get_ylabel().strip() for axes in figure.axes[:5]]
    assert labels == ["$eye_{$", "Action", "gear", "Action", "Reward"]
