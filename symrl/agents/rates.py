"""Learning rates that follow an option's schedule, until the user sets them."""

import dataclasses
import warnings

from symrl.basics.schedules import Schedule
from symrl.basics.types import State
from symrl.configs import AgentConfig
from symrl.updaters.optimizers import Optimizer


class ScheduledRates:
    def __init__(self) -> None:
        self._followers: dict[Optimizer, tuple[str, Schedule]] = {}
        self._written: dict[Optimizer, object] = {}

    def add(self, optimizer: Optimizer, option: str, schedule: Schedule) -> None:
        self._followers[optimizer] = option, schedule
        self._written[optimizer] = optimizer.learning_rate = schedule.start

    def follow(self, steps: int) -> None:
        for optimizer, (_, schedule) in self._followers.items():
            self._written[optimizer] = optimizer.learning_rate = schedule(steps)

    def accept(self) -> None:
        """The present rates have come from a checkpoint, and not from the user."""
        self._written = {optimizer: optimizer.learning_rate for optimizer in self._followers}

    def overruled(self, config: AgentConfig) -> AgentConfig:
        """Ends the schedule of each rate that was set by hand, also in the config that is saved."""
        for optimizer, (option, schedule) in self._followers.items():
            if (rate := optimizer.learning_rate) != self._written[optimizer]:
                warnings.warn(f"{option} was set by hand, so its schedule has ended.", stacklevel=2)
                self._followers = {k: x for k, x in self._followers.items() if x[0] != option}
                constant: State = {option: schedule.start if callable(rate) else rate}
                return self.overruled(dataclasses.replace(config, **constant))
        return config
