"""Plays episodes with an exported policy. It needs TensorFlow and Gymnasium, but not symrl."""

import argparse

import gymnasium as gym


def play(path, env_id, episodes):
    import tensorflow as tf

    model = tf.saved_model.load(path)
    policy = model.signatures["serving_default"]
    env = gym.make(env_id)
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        total, over = 0.0, False
        while not over:
            action = policy(observation=tf.constant(obs[None], tf.float32))["action"].numpy()[0]
            obs, reward, terminated, truncated, _ = env.step(action)
            total, over = total + reward, terminated or truncated
        print(f"SavedModel episode {episode + 1}: return {total:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="runs/demo-model")
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--episodes", type=int, default=3)
    arguments = parser.parse_args()
    play(arguments.path, arguments.env, arguments.episodes)
