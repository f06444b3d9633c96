"""Minari datasets and files that do not fit, or are damaged."""

import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from minari.data_collector import EpisodeBuffer

import symrl
from tests.envs import small

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari's, of what it is not told
OBSERVED, ACTIONS = Dict(room=Discrete(4), speed=Box(-np.inf, np.inf, (1,))), Box(-1, 1, (1,))


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = EpisodeBuffer(
        observations={"room": np.arange(3), "speed": np.zeros((3, 1), np.float32)},
        actions=np.zeros((2, 1), np.float32),
        rewards=[1, 1],
        terminations=[False, True],
        truncations=[False, False],
    )
    spaces = {"observation_space": OBSERVED, "action_space": ACTIONS}
    return minari.create_dataset_from_buffers("rooms-v0", [episode], **spaces)


@pytest.mark.parametrize(
    ("observed", "actions", "name"),
    [
        (Dict(room=Discrete(9), speed=OBSERVED["speed"]), ACTIONS, "observation_space"),
        (Dict(room=Discrete(4), speed=Box(-5, 5, (1,))), ACTIONS, "observation_space"),
        (OBSERVED, Box(-2, 2, (1,)), "action_space"),
    ],
)
def test_other_spaces_are_refused_though_the_numbers_fit(dataset, observed, actions, name):
    agent = small("TD3", symrl.EnvSpec(observed, actions))
    for learn in (agent.fit, agent.imitate):
        with pytest.raises(symrl.InvalidInputError, match=f"rooms-v0 has the {name}"):
            learn("rooms-v0", 1)
    assert len(agent.fit([*dataset.iterate_episodes()], 0).replay) == 2


def test_another_dtype_is_the_same_space(dataset):
    observed = Dict(room=Discrete(4), speed=Box(-3e38, 3e38, (1,), np.float64))
    assert len(small("TD3", symrl.EnvSpec(observed, ACTIONS)).fit(dataset, 0).replay) == 2


@pytest.mark.parametrize("name", ["metadata.json", "main_data.hdf5"])
@pytest.mark.parametrize("content", [None, b"", b"{}"])
def test_a_damaged_dataset_is_named(dataset, tmp_path, name, content):
    path = tmp_path / "rooms-v0" / "data" / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(symrl.StorageError, match="Cannot read the Minari dataset rooms-v0"):
        small("TD3", symrl.EnvSpec(OBSERVED, ACTIONS)).fit("rooms-v0", 1)


def test_a_damaged_compressed_file_is_named(tmp_path):
    np.savez_compressed(path := tmp_path / "steps.npz", obs=np.arange(999))
    path.write_bytes((content := path.read_bytes())[:60] + b"\xff" * 40 + content[100:])
    with pytest.raises(symrl.StorageError, match=r"Cannot read .*steps\.npz"):
        small("TD3", symrl.EnvSpec(OBSERVED, ACTIONS)).fit(path, 1)
