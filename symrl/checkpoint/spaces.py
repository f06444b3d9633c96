"""Gymnasium spaces as plain data, for checkpoints and for the descriptions of exports."""

import numpy as np
from gymnasium import spaces

from symrl.errors import CheckpointError
from symrl.utils import checks
from symrl.utils.types import State


def space_to_record(space: spaces.Space) -> State:
    """A nest of JSON values and arrays."""
    if isinstance(space, spaces.Dict):
        items = [[key, space_to_record(child)] for key, child in space.spaces.items()]
        return {"type": "Dict", "items": items}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_record(child) for child in space.spaces]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high, "dtype": space.low.dtype.name}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.array(space.n).tolist()}
    if isinstance(space, spaces.Discrete):
        record: State = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    else:
        assert isinstance(space, spaces.MultiDiscrete)  # an EnvSpec admits no other kind
        record = {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    return record | {"dtype": np.dtype(space.dtype).name}


def space_from_record(record: State) -> spaces.Space:
    match record["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_record(child)) for key, child in record["items"]])
        case "Tuple":
            return spaces.Tuple([space_from_record(child) for child in record["items"]])
        case "Box":
            low, high = np.array(record["low"]), np.array(record["high"])
            return spaces.Box(low, high, low.shape, record["dtype"])
        case "MultiBinary":
            size = np.prod(record["n"], dtype=float)
            checks.integer("The size of a MultiBinary", size, at_most=2**24)
            return spaces.MultiBinary(record["n"])
        case "Discrete":
            # Older Gymnasium has no dtype argument, and only int64.
            dtype = {} if record["dtype"] == "int64" else {"dtype": record["dtype"]}
            return spaces.Discrete(record["n"], start=record["start"], **dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(record["nvec"], record["dtype"], start=record["start"])
    raise CheckpointError(f"Unknown kind of space: {record['type']!r}.")
