"""DDPG with Keras convolutional networks: point at the bright pixel of a small image."""

import argparse

import gymnasium as gym
import numpy as np

import symrl

SIZE = 8


class PointAtTheDot(gym.Env):
    """Episodes of one step, rewarded with minus the distance from the action to the dot."""

    observation_space = gym.spaces.Box(0, 255, (SIZE, SIZE, 1), np.uint8)
    action_space = gym.spaces.Box(0, SIZE - 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dot = self.np_random.integers(SIZE, size=2)
        self.image = self.np_random.integers(30, size=(SIZE, SIZE, 1), dtype=np.uint8)
        self.image[tuple(self.dot)] = 255
        return self.image, {}

    def step(self, action):
        return self.image, -np.linalg.norm(action - self.dot), True, False, {}


def networks():
    import keras
    from keras import layers

    def features(image):  # a network gets the raw values as floats, and scales them itself
        x = layers.Conv2D(8, 2, strides=2, activation="relu")(layers.Rescaling(1 / 255)(image))
        return layers.Dense(64, "relu")(layers.Flatten()(x))

    keras.utils.set_random_seed(0)  # a Keras model brings its own initial weights
    image, action = keras.Input((SIZE, SIZE, 1)), keras.Input((2,))
    joined = layers.concatenate([features(image), layers.Rescaling(2 / (SIZE - 1), -1)(action)])
    return (
        keras.Model(image, layers.Dense(2)(features(image))),
        keras.Model([image, action], layers.Dense(1)(layers.Dense(64, "relu")(joined))),
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    steps = parser.parse_args(argv).steps

    spec = symrl.EnvSpec.from_env(PointAtTheDot())
    policy, critic = (
        kind(spec, network=model)
        for kind, model in zip(
            [symrl.DeterministicMLPPolicy, symrl.ContinuousMLPQ], networks(), strict=True
        )
    )
    agent = symrl.DDPG(
        PointAtTheDot,
        policy=policy,
        critic=critic,
        batch_size=64,
        warmup_steps=1000,
        exploration_noise=0.3,
    )
    print("Acting runs through", policy.backend)
    print("Before:", agent.evaluate(episodes=100))
    print("After: ", agent.train(steps).evaluate(episodes=100))


if __name__ == "__main__":
    main()
