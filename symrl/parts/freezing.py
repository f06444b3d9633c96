"""Keeps a Keras model's saved weights with their layers, whose numbers depend on what is frozen."""

from symrl.errors import CheckpointError
from symrl.graphs.keras_network import KerasNetwork
from symrl.utils.types import State


def renamed(state: State, source: State, network: KerasNetwork) -> State:
    """A part's saved state, in the network's names. `source` is that of the part that trained."""
    mine = network.unfrozen_names
    theirs = source["unfrozen_names"] or _guessed(source, network)
    if theirs == mine or {*theirs.values()} != {*mine.values()}:
        return state | {"unfrozen_names": theirs}
    own = {unfrozen: name for name, unfrozen in mine.items()}

    def moved(values: State) -> State:
        return {own[theirs[k]] if k in theirs else k: value for k, value in values.items()}

    executor, updater = state["executor"], state["updater"]
    executor = executor | {key: moved(executor[key]) for key in ("params", "sums")}
    updater = updater and updater | {"slots": moved(updater["slots"]), "is_partial": True}
    return state | {"executor": executor, "updater": updater, "unfrozen_names": mine}


def _guessed(state: State, network: KerasNetwork) -> dict[str, str]:
    """Where a state does not say what was frozen, its optimiser lists what was not."""
    mine, trained = network.unfrozen_names, state["updater"] and state["updater"]["slots"].keys()
    if not trained or trained == network.trainable:
        return mine
    if trained == network.trainable_unfrozen:
        return {name: name for name in mine.values()}
    raise CheckpointError(
        "it was saved from another model, or with other layers frozen. Load it with the model as "
        "it was and save it again; then any layers may be frozen."
    )
