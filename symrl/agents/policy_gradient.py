"""REINFORCE (Williams, 1992)."""

from typing import Any

import numpy as np

from symrl.agents.assembly import Assembly
from symrl.agents.batches import checked_batch
from symrl.agents.on_policy import OnPolicyAgent
from symrl.configs import PolicyGradientConfig
from symrl.errors import InvalidInputError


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

    def _improve(self, data: dict[str, Any]) -> dict[str, float]:
        loss = self.policy.update_params(data["obs"], data["action"], data["advantage"])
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
        self.policy.update_params(data["obs"], data["action"], np.zeros_like(data["advantage"]))
        self.policy.set_state(state)
