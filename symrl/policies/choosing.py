"""What policies with discrete choices share: masks."""

from dataclasses import dataclass

import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.experience.masks import Mask
from symrl.policies.stochastic import StochasticPolicy
from symrl.utils import checks
from symrl.utils.spaces import as_spec

# Below any value, yet nothing in a KL once multiplied by the 1e-30 that stands in for 0.
_FORBIDDEN = -1e20


@dataclass(eq=False, repr=False, kw_only=True)
class ChoosingPolicy(StochasticPolicy):
    masked: bool = False

    def __post_init__(self) -> None:
        self.masked = checks.flag("masked", self.masked)
        self.mask_field = Mask(as_spec(self.spec).action_space) if self.masked else None
        super().__post_init__()

    def use_masks(self) -> None:
        if self.has_parameters and not self.masked:
            raise InvalidInputError(
                "This policy has made its parameters already. Make it with masked=True."
            )
        if not self.masked:
            self.masked, self.mask_field = True, Mask(self.action_space)
            self.use_normalizer(self.normalizer)

    def _allowed(self, logits: tf.Tensor, *mask: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.cast(mask[0], logits.dtype) > 0, logits, _FORBIDDEN) if mask else logits
