"""Checks the gradients of a policy with a hand-written operation: first wrong, then right."""

import gymnasium as gym
import tensorflow as tf

import symrl
from symrl.gradcheck import check_gradients
from symrl.graphs import dense


def make_policy(derivative):
    @tf.custom_gradient
    def softsign(x):
        return x / (1 + tf.abs(x)), lambda upstream: upstream * derivative(x)

    def network(params, obs):
        return dense(params, "out", softsign(dense(params, "fc1", obs, 16)), 2)

    return symrl.CategoricalMLPPolicy(gym.make("CartPole-v1"), network=network)


def main(argv=None):
    print("With the square forgotten, everything before the operation is wrong:")
    print(check_gradients(make_policy(lambda x: 1 / (1 + tf.abs(x)))))
    print("\nCorrected:")
    print(check_gradients(make_policy(lambda x: 1 / (1 + tf.abs(x)) ** 2)))


if __name__ == "__main__":
    main()
