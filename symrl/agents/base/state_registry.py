"""All the state of an agent, so that none is lost between a save and a load."""

import copy
import warnings
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, cast

from symrl.agents.base.attributes import PlainAttributes, as_stateful, parts_in
from symrl.agents.base.metrics import LatestMetrics
from symrl.agents.base.scheduled_rates import ScheduledRates
from symrl.checkpoint import classes, declared
from symrl.checkpoint.checkpoints import restoring
from symrl.compiler.runtime.routines import Routine
from symrl.errors import CheckpointError, InvalidInputError, UsageError
from symrl.executors import Compiled, Executor
from symrl.experience import Explorer
from symrl.experience.reward_scale import RewardScale
from symrl.experience.slots import StepSpec
from symrl.parts import ObservationNormalizer, Part
from symrl.parts.observing import ObservingPart
from symrl.updaters import Updater
from symrl.utils import recipes
from symrl.utils.fields import Column
from symrl.utils.types import State, Stateful

GOAL_FUNCTIONS = ("compute_reward", "compute_terminated")
PARTS = ("policy", "critic", "replay", "noise", *GOAL_FUNCTIONS)
"""The keywords that take a part, and not an option."""
_TRANSIENT = ("_is_prepared",)


@dataclass(eq=False)
class Registry:
    """A builder fills it. Parts that were attached to the agent later are found when saving."""

    kept: dict[str, Stateful] = field(default_factory=dict)
    remembered: list[str] = field(default_factory=list)
    """The names of attributes."""
    rates: list[tuple[str, Updater]] = field(default_factory=list)
    """Each updater, with the option that holds its learning rate."""
    scheduled_rates: ScheduledRates = field(default_factory=ScheduledRates)
    followers: list[Callable[[int], None]] = field(default_factory=list)
    """Each brings something to its scheduled value, given the environment steps."""
    extras: list[Column] = field(default_factory=list)
    keeps_infos: bool = False
    asked: dict[str, tuple[object, bool]] = field(default_factory=dict)
    """Each part that the user could have given, and whether `build` made it instead."""
    sampled: dict[int, list[Any]] = field(default_factory=dict)
    """What `sample` last gave each environment: the action, what to store for it, and extras."""
    takes_any_action: bool = False
    """Whether the agent can learn from actions that its present policy has not chosen."""
    catch_ups: list[Callable[[], None]] = field(default_factory=list)
    """Each takes note of what callbacks or the user may have done since the last step."""
    metrics: LatestMetrics = field(default_factory=LatestMetrics)
    routines: list[Routine] = field(default_factory=list)
    """Those with which the agent learns."""
    rewards: RewardScale | None = None
    refusal: str | None = None
    """Why the agent is only a stand-in, which must neither learn nor be saved."""
    normalizer: ObservationNormalizer | None = None
    _plain: dict[str, PlainAttributes] = field(default_factory=dict)
    _homeless: State = field(default_factory=dict)
    """Saved parts for which the agent has no place. They go into its checkpoints as they came."""

    @property
    def steps(self) -> list[Compiled]:
        return [step for step in self.kept.values() if isinstance(step, Compiled)]

    @property
    def explorer(self) -> Explorer:
        return cast(Explorer, self.kept["explorer"])

    @property
    def step_spec(self) -> StepSpec:
        return StepSpec(self.extras, self.keeps_infos)

    @property
    def is_complete(self) -> bool:
        return bool(self._plain)

    def require_own_class(self) -> None:
        if self.refusal is not None:
            raise UsageError(self.refusal)

    def unsaved(self, agent: object) -> list[str]:
        """The parts that a checkpoint cannot hold."""
        return [
            k for k, recipe in self.recipes(agent).items() if not (recipe["part"] or recipe["made"])
        ]

    def complete(self, agent: object, earlier: Container[str]) -> None:
        """Ends the building. `earlier` are the attributes that the agent had before it."""
        kind = type(agent).__name__
        for name, (part, _) in self.asked.items():
            if name in PARTS and vars(agent).get(name) not in (None, part):
                raise InvalidInputError(f"{kind}.build must get its {name} from builder.{name}.")
        for name in self.remembered:
            if not hasattr(agent, name):
                raise InvalidInputError(
                    f"{kind} is to remember {name!r}, but has no such attribute."
                )
        private = [name for name in vars(agent) if name[0] == "_"]
        ignored = {
            *_TRANSIENT,
            *PARTS,
            *self.remembered,
            *private * classes.is_built_in(type(agent)),
        }
        self._plain = {k: PlainAttributes(x, ()) for k, x in self._helpers().items()}
        self._plain["explorer"] = PlainAttributes(self.explorer, ("random_steps",))
        self._plain["agent"] = PlainAttributes(agent, ignored, earlier)

    def part(self, agent: object, name: str) -> object:
        """The agent's attribute, which the user may have replaced, or else what `build` got."""
        return self.asked[name][0] if getattr(agent, name, None) is None else getattr(agent, name)

    def describe_networks(self) -> str:
        made = ((name, part) for name, (part, _) in self.asked.items())
        return "; ".join(f"{k}: {x.describe()}" for k, x in made if isinstance(x, ObservingPart))

    def recipes(self, agent: object) -> dict[str, State]:
        """How to make the parts again; None in the place of what holds the user's code."""
        found: dict[str, State] = {}
        for name in self.asked.keys() & PARTS:
            asked, is_made = self.asked[name]
            part = self.part(agent, name)
            pieces = {"part": part}
            if isinstance(part, Part):
                pieces |= {"updater": part.updater, "grad_req": part.executor.grad_req}
            found[name] = {key: recipes.describe_if_plain(x) for key, x in pieces.items()}
            found[name]["made"] = is_made and part is asked
        return dict(sorted(found.items()))

    def get_state(self, agent: object) -> State:
        self.audit(agent)
        attached = {name: part.get_state() for name, part in self.attached(agent).items()}
        return {
            "parts": {k: attached.pop(k, None) or x.get_state() for k, x in self.kept.items()},
            "sampled": [[env, *choice] for env, choice in self.sampled.items()],
            "attached": self._homeless | attached,
            "attributes": {k: self._plain[k].changed(x) for k, x in self._owners(agent).items()},
            "progress": declared.state_of(agent, self.remembered),
        }

    def set_state(self, agent: object, state: State) -> None:
        saved, others = dict(state["parts"]), dict(state["attached"])
        if state["is_loose"]:  # it tells neither these apart, nor every step
            others = {name: saved.pop(name) for name in saved.keys() - self.kept.keys()}
            saved = {k: x.get_state() for k, x in self.kept.items() if x in self.steps} | saved
        if differing := sorted(saved.keys() ^ self.kept.keys()):
            raise CheckpointError(
                f"only it or only this {type(agent).__name__} has {', '.join(differing)}. Neither "
                "its class nor its options may change which parts an agent has."
            )
        places = self.kept | self.attached(agent)
        for name, value in (saved | others).items():
            if name in places:
                places[name].set_state(value)
        self.scheduled_rates.accept()
        self._homeless = {k: copy.deepcopy(x) for k, x in others.items() if k not in places}
        for key, owner in self._owners(agent).items():
            if lost := PlainAttributes.restore(owner, state["attributes"].get(key, {})):
                warnings.warn(
                    f"The resume is not exact: the {key}'s {', '.join(sorted(lost))} held objects "
                    "that a new one lacks. Make them in build, or keep such values as plain data.",
                    stacklevel=2,
                )
        self.sampled = {env: copy.deepcopy(choice) for env, *choice in state["sampled"]}
        declared.restore(agent, self.remembered, state["progress"])

    def rehome(self, name: str, value: object) -> None:
        """A saved part that `build` does not make gets its state when it is attached again."""
        for path, part in parts_in(value, name) if self._homeless else ():
            if path in self._homeless:
                with restoring(f"the saved state of {path}"):
                    as_stateful(path, part).set_state(self._homeless[path])
                del self._homeless[path]

    def audit(self, agent: object) -> None:
        """Refuses a step that trains a network which no checkpoint would hold."""
        owners: list[object] = [*self.kept.values(), *self.attached(agent).values()]
        owners += [getattr(agent, name) for name in self.remembered]
        owners += [x for owner in owners for _, x in parts_in(getattr(owner, "__dict__", {}))]
        known = {x.params.flat_cell for x in owners if isinstance(x, Part | Executor)}
        for step in self.steps:
            if any(cell.name == "a parameter" for cell in step.written_cells - known):
                raise UsageError(
                    f"{step.__name__} changes a network that {type(agent).__name__} does not know "
                    "and so could not save. Hand it to builder.add or builder.keep."
                )

    def trains(self, part: Part) -> bool:
        """Whether the part has been updated, or a compiled step would do so."""
        is_written = any(part.params.flat_cell in step.written_cells for step in self.steps)
        return is_written or part.updater is None or part.updater.count > 0

    def attached(self, agent: object) -> dict[str, Stateful]:
        known = [*self.kept.values(), *(vars(agent).get(k) for k in ("replay", "noise"))]
        known += [self.normalizer, *(getattr(agent, name) for name in self.remembered)]
        held = {k: x for k, x in vars(agent).items() if k not in ("replay", "noise")}
        held |= {f"({key})": vars(x) for key, x in self._helpers().items()}
        known += [vars(helper).get("_streams") for helper in self._helpers().values()]
        found = (x for x in parts_in(held) if id(x[1]) not in map(id, known))
        return {name: as_stateful(name, part) for name, part in found if name != "_registry"}

    def _owners(self, agent: object) -> dict[str, object]:
        return {"agent": agent} | self._helpers()

    def _helpers(self) -> dict[str, object]:
        """The user's explorer, and a noise of theirs that does not say what its state is."""
        explorer, (noise, _) = self.kept["explorer"], self.asked.get("noise", (None, None))
        found: dict[str, object] = (
            {} if classes.is_built_in(type(explorer)) else {"explorer": explorer}
        )
        is_mute = hasattr(noise, "__dict__") and not hasattr(noise, "get_state")
        return found | ({f"noise {type(noise).__name__}": noise} if is_mute else {})
