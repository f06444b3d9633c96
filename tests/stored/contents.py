"""Compares an agent with the raw contents of the checkpoint that it was loaded from."""

import numpy as np

from symrl.agents.base.saving import content
from symrl.checkpoint import checkpoints, codec

# Draws follow from a count now, and observations that waited for a normaliser have entered it.
_REPLACED = {"generator", "generators", "streams", "normalizer", "refilled"}


def numbers(state, path=()):
    if isinstance(state, dict | list | tuple):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            yield from () if key in _REPLACED else numbers(item, (*path, key))
    elif state is not None:
        yield path, state


def assert_holds_all_of(path, agent):
    """Every weight, moment, count and stored step would be saved again as it was."""
    manifest = checkpoints.read_manifest(path)
    old = codec.decode(manifest["state"], lambda i: np.load(path / manifest["folder"] / f"{i}.npy"))
    new = content(agent, agent._setup, replay=True)
    new["parts"] = new["parts"] | new["attached"]
    found = dict(numbers(new))
    wanted = dict(numbers({key: old[key] for key in ("parts", "replay", "progress", "updates")}))
    assert len(wanted) > 20
    for place, value in wanted.items():
        np.testing.assert_array_equal(found[place], value, err_msg=str(place))
    if saved := old["parts"]["policy"]["normalizer"]:
        count, rows = saved["count"], saved["waiting"]
        normalizer = agent.policy.normalizer
        assert normalizer.count == count + len(rows)
        np.testing.assert_allclose(
            normalizer.mean * normalizer.count, count * saved["mean"] + rows.sum(0)
        )
