"""PPO with a KL penalty, optimised by L-BFGS-B."""

import math

import numpy as np
import scipy.optimize
import tensorflow as tf

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.on_policy import OnPolicyAgent
from symrl.configs import PenaltyPPOConfig
from symrl.critics import ValueMLP
from symrl.errors import DivergenceError, InvalidInputError
from symrl.executors import Context
from symrl.experience.masks import MASK
from symrl.utils.types import Metrics

_PENALTY_RANGE = (1e-4, 1e4)


class PenaltyPPO(OnPolicyAgent):
    """Proximal policy optimisation with an adaptive KL penalty (Schulman et al., 2017).

    It minimises penalty · KL - surrogate over the flat parameters, and then refits the baseline.
    L-BFGS-B needs no learning rate, so `policy_lr` is refused; parameters that the policy's updater
    freezes stay frozen. `penalty` is the present weight of the KL.
    """

    config_type = PenaltyPPOConfig
    config: PenaltyPPOConfig
    critic: ValueMLP

    def build(self, builder: Builder) -> None:
        super().build(builder)
        if "policy_lr" in builder.stated:
            raise InvalidInputError(
                "PenaltyPPO has no use for policy_lr, since L-BFGS-B chooses its steps. Leave it "
                "out; target_kl and max_kl say how far they go."
            )
        if (adjusted := self.policy.graph.adjusted) and not builder.is_loading:
            raise InvalidInputError(
                f"PenaltyPPO cannot keep what a training pass assigns to {', '.join(adjusted)}, "
                "as that could exceed max_kl. Use PPO, or a network without such layers."
            )
        self.penalty = self.config.penalty
        builder.remember("penalty")
        self._objective = builder.compile(
            "objective", self._lagrangian, seed=builder.seed("dropout")
        )
        self._measure = builder.compile("measurements", self._measurements)

    def _lagrangian(self, ctx: Context, penalty: tf.Tensor, data: Batch) -> tuple[tf.Tensor, ...]:
        batch = data["pdist"], data["obs"], data["action"], data["advantage"]
        return self.policy.compute_lagrangian(
            penalty, *batch, surrogate=self.config.surrogate, training=True, mask=data.get(MASK)
        )

    def _measurements(self, ctx: Context, data: Batch) -> tuple[tf.Tensor, ...]:
        batch = data["pdist"], data["obs"], data["action"], data["advantage"]
        surrogate, kl = self.policy.compute_surr_kl(
            *batch, surrogate=self.config.surrogate, mask=data.get(MASK)
        )
        return surrogate, kl, tf.reduce_mean(self.policy.compute_entropy(data["pdist"]))

    def improve(self, data: Batch) -> Metrics:
        config, start = self.config, self.policy.get_parameters_flat()
        surrogate_before, kl_before, entropy = map(float, self._measure(data))
        try:
            proposal = self._search(start, data)
            proposed_kl = self._kl_at(proposal, data)
            # Go back along the step until it is within max_kl; the last resort is no step.
            for fraction in (*(0.7**n for n in range(20)), 0.0):
                if self._kl_at(start + fraction * (proposal - start), data) <= config.max_kl:
                    break
        except BaseException:
            self.policy.set_parameters_flat(start)
            raise
        surrogate, kl, _ = map(float, self._measure(data))
        metrics = {
            "surrogate_before": surrogate_before,
            "surrogate_after": surrogate,
            "kl_before": kl_before,
            "kl_after": kl,
            "penalty": self.penalty,
            "entropy": entropy,
            "perplexity": math.exp(min(entropy, 700)),
        }
        if config.adapt_penalty and not 1 / 1.5 <= proposed_kl / config.target_kl <= 1.5:
            factor = 2 if proposed_kl > config.target_kl else 0.5
            self.penalty = float(np.clip(self.penalty * factor, *_PENALTY_RANGE))
        return metrics | super().improve(data)

    def _search(self, start: np.ndarray, data: Batch) -> np.ndarray:
        """The best finite point that L-BFGS-B finds."""
        policy, draws = self.policy, self._objective.get_state()
        frozen = {name for name, request in policy.executor.grad_req.items() if request == "null"}
        moves, updater = np.ones(start.size), policy.updater
        assert updater is not None
        for name, span in policy.params.spans.items():
            moves[span] = name not in frozen and updater.optimizer_of(name) is not None
        state = {cell: cell.array() for cell in policy.params.state_cells.values()}
        least, best, slope = math.inf, start, np.zeros(start.size)

        def allowed(flat: np.ndarray) -> np.ndarray:
            return updater.constrained(tf.constant(flat)).numpy()

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal least, best, slope
            # A line search needs one fixed dropout mask; Keras keeps its seed in the state.
            self._objective.set_state(draws)
            for cell, array in state.items():
                cell.set(array)
            try:
                policy.set_parameters_flat(flat := allowed(flat))
                gain, ascent = self._objective(self.penalty, data)
                value, gradient = -float(gain), -ascent.astype(np.float64) * moves
            except DivergenceError:
                value, gradient = math.inf, slope
            if value > least + 1e6 * (1 + abs(least)) and (flat != best).any():
                # Interpolating against a wall gives a step of nothing, which counts as converged.
                # This parabola sends the search back to a quarter of its step instead.
                step = flat - best
                rise = abs(slope @ step)
                return least + rise, 3 * rise * step / (step @ step)
            if value < least:
                least, best, slope = value, flat.copy(), gradient
            return min(value, 1e30), gradient

        options = {"maxiter": self.config.lbfgs_iterations}
        scipy.optimize.minimize(
            loss, start.astype(np.float64), jac=True, method="L-BFGS-B", options=options
        )
        for cell, array in state.items():
            if cell.dtype.kind == "f":  # seeds move on, but statistics must not escape max_kl
                cell.set(array)
        return best

    def _kl_at(self, flat: np.ndarray, data: Batch) -> float:
        self.policy.set_parameters_flat(flat)
        try:
            return float(self._measure(data)[1])
        except DivergenceError:
            return math.inf

    def prepare_learning(self) -> None:
        super().prepare_learning()
        self._objective.prepare(self.penalty, self._blank_data())
        self._measure.prepare(self._blank_data())
