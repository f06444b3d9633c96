"""REINFORCE (Williams, 1992)."""

import math
from typing import Any

import numpy as np

from symrl.agents.assembly import Assembly
from symrl.agents.batches import checked_batch, take
from symrl.agents.on_policy import OnPolicyAgent
from symrl.configs import PolicyGradientConfig
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.policies import StochasticPolicy


class PolicyGradient(OnPolicyAgent):
    """One step on mean(-log π · advantage) for each rollout, with the reward-to-go.

    Keywords are the fields of `symrl.configs.PolicyGradientConfig`, and the parts `policy` and
    `critic`. `learn(obs=, action=, reward=)` takes that step with `reward` as the advantage.
    """

    config_type = PolicyGradientConfig

    def _build(self, assembly: Assembly) -> None:
        if not self.config.baseline and "critic" in assembly.given:
            raise InvalidInputError("A critic contradicts baseline=False.")
        super()._build(assembly)
        self._step = self._compile(self._reinforce)
        self._step._streams = self.policy._streams  # which a checkpoint has with the policy
        self._obstacle = self._find_obstacle()
        if self._obstacle and self.config.backend == "native":
            raise InvalidInputError(f'backend="native" is not possible: {self._obstacle}.')

    def _find_obstacle(self) -> str | None:
        """Why the policy has to get each rollout as it is, in arrays."""
        policy, params = self.policy, self.policy.params
        if type(policy).update_params is not StochasticPolicy.update_params:
            return f"{type(policy).__name__} has an update_params of its own"
        if self.critic is None and any(params[k].dtype.kind == "f" for k in params._own_state()):
            return "rollouts differ in length, and padding would change the policy's statistics"
        return None

    def _reinforce(self, ctx: Context, obs: Any, action: Any, advantage: Any) -> Any:
        return self.policy.update_params(obs, action, advantage)

    def _padded(self, data: dict[str, Any]) -> tuple[Any, Any, np.ndarray]:
        """The same loss on a whole number of rollouts, so that few shapes are compiled."""
        length, size = len(data["advantage"]), self.config.rollout_size
        rows = np.arange(math.ceil(length / size) * size)
        obs, action, advantage = take(
            (data["obs"], data["action"], data["advantage"]), rows % length
        )
        return obs, action, advantage * (rows < length) * (len(rows) / length)

    def _find_backend(self) -> tuple[str, str | None]:
        return ("tensorflow", self._obstacle) if self._obstacle else super()._find_backend()

    def _improve(self, data: dict[str, Any]) -> dict[str, float]:
        if self._obstacle:
            loss = self.policy.update_params(data["obs"], data["action"], data["advantage"])
        else:
            loss = self._step(*self._padded(data))
        return {"loss": float(loss)} | ({} if self.critic is None else self._run_epochs(data))

    def _learn_due(self, limit: int | None) -> dict[str, float]:
        rollout, size = self._rollout, self.config.rollout_size
        if self.critic is not None:
            return super()._learn_due(limit)
        # No value can stand in for the rest of an episode, so wait a while for its end.
        is_due = len(rollout) >= (size if rollout.ends_an_episode else 2 * size)
        return self._iterate(rollout.take(len(rollout))) if is_due else {}

    def _learn_from(self, batch: dict[str, Any]) -> dict[str, float]:
        batch = checked_batch(self.policy, batch, ("obs", "action", "reward"))
        if self.policy.normalizer is not None:
            self.policy.normalizer.update(batch["obs"])
        loss = self.policy.update_params(batch["obs"], batch["action"], batch["reward"])
        self.updates += 1
        return {"loss": float(loss)}

    def _prepare_learning(self) -> None:
        super()._prepare_learning()
        data, state = self._blank_data(), self.policy.get_state()
        if not self._obstacle:
            self._step.prepare(*self._padded(data))
            if self.critic is None:  # a rollout that waits for its episode's end
                self._step.prepare(*self._padded(take(data, [0] * (self.config.rollout_size + 1))))
            return
        self.policy.update_params(data["obs"], data["action"], np.zeros_like(data["advantage"]))
        self.policy.set_state(state)
