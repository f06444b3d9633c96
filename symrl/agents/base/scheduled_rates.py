"""Learning rates that follow an option's schedule, until the user sets them."""

import dataclasses
import warnings

import numpy as np

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_number
from symrl.compiler.frontend.recording import Buffer
from symrl.configs import AgentConfig
from symrl.updaters.optimizers import Optimizer
from symrl.utils.schedules import Schedule
from symrl.utils.types import State


class ScheduledRates:
    def __init__(self) -> None:
        self._followers: dict[Optimizer, tuple[str, Schedule, Buffer]] = {}
        """With the option, the schedule, and the rate that it gave last."""

    def add(self, optimizer: Optimizer, option: str, schedule: Schedule) -> None:
        self._followers[optimizer] = option, schedule, Buffer(np.array(schedule.start))
        optimizer.learning_rate = schedule.start

    def follow(self, steps: int) -> None:
        recording.fixed(self, "_followers")
        for optimizer, (_, schedule, written) in self._followers.items():
            if optimizer.is_steady:
                is_own = (rate := optimizer.rate_at(0)) == written.get()
                written.set(np.where(is_own, schedule(steps), written.get()))
                optimizer.learning_rate = as_number(np.where(is_own, written.get(), rate))

    def accept(self) -> None:
        """The present rates have come from a checkpoint, and not from the user."""
        for optimizer, (*_, written) in self._followers.items():
            written.set(optimizer.rate_at(0) if optimizer.is_steady else 0)

    def overruled(self, config: AgentConfig) -> AgentConfig:
        """Ends the schedule of each rate that was set by hand, also in the config that is saved."""
        for optimizer, (option, schedule, written) in self._followers.items():
            if (rate := optimizer.learning_rate) != written.get():
                warnings.warn(f"{option} was set by hand, so its schedule has ended.", stacklevel=2)
                self._followers = {k: x for k, x in self._followers.items() if x[0] != option}
                constant: State = {option: schedule.start if callable(rate) else rate}
                return self.overruled(dataclasses.replace(config, **constant))
        return config
