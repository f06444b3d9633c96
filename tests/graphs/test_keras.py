"""A Keras model means what it means in Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers

import symrl
from symrl import SGD, Updater
from tests.envs import SPEC, UNIT, AnySpaces, small
from tests.runtimes import FORMATS, run_export

OBS = np.random.default_rng(0).uniform(-1, 1, (16, 3)).astype(np.float32)
TARGET = -OBS.sum(axis=1)
PENDULUM = symrl.EnvSpec(
    spaces.Box(np.float32([-1, -1, -8]), np.float32([1, 1, 8])), spaces.Box(-2, 2, (1,))
)

pytestmark = pytest.mark.filterwarnings("error:The network")


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def model(*middle, outputs=1, **last):
    return keras.Sequential([keras.Input((3,)), *middle, layers.Dense(outputs, **last)])


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x * x))
        return x


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [layers.Dense(4, kernel_regularizer="l2", bias_regularizer="l1")],
        lambda: [layers.Dense(4, activity_regularizer=keras.regularizers.L2(0.1))],
        lambda: [layers.Dense(4), Penalised()],
        lambda: [layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(0.5))],
        lambda: [layers.SpectralNormalization(layers.Dense(4))],
    ],
    ids=["regulariser", "activity", "add_loss", "constraint", "spectral"],
)
def test_training_equals_keras_own(middle):
    network = model(*middle())
    critic = symrl.ValueMLP(SPEC, network=network).define_exe(Updater(SGD(0.1)))
    step = symrl.compile(lambda ctx, obs, target: critic.update_params(obs, target))
    network.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    for update in (critic.update_params, step, step):
        update(OBS, TARGET)
        network.train_on_batch(OBS, TARGET[:, None])
    np.testing.assert_allclose(critic.get_values(OBS), network(OBS)[:, 0], atol=1e-5)


def test_an_executors_backward_includes_the_regulariser():
    network = model(kernel_regularizer=keras.regularizers.L2(0.5))
    executor = symrl.executors.Executor(symrl.graphs.Graph(network, {"x": (3,)}))
    grads = executor.backward(0 * executor.forward({"x": OBS}, training=True))
    np.testing.assert_allclose(grads["layer1_weight"], executor.params["layer1_weight"])


def test_penalty_ppo_heeds_regularisers_and_constraints():
    def trained(**options):
        keras.utils.set_random_seed(0)
        env = AnySpaces(SPEC.observation_space, spaces.Discrete(2))
        policy = symrl.CategoricalMLPPolicy(env, network=model(outputs=2, **options))
        agent = small("PenaltyPPO", env, policy=policy, max_kl=100, penalty=0)
        return agent.train(16, progress=False).policy.params["layer1_weight"]

    assert abs(trained(kernel_regularizer=keras.regularizers.L2(100))).max() < 0.1
    assert trained(kernel_constraint="non_neg").min() >= 0 > trained().min()


def test_a_subclassed_model_drops_out_in_training_only():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.dropout = layers.Dense(64), layers.Dropout(0.5)

        def call(self, x):
            return self.dropout(self.dense(x))

    executor = symrl.executors.Executor(symrl.graphs.Graph(Net(), {"x": (3,)}))
    assert 0.4 < (executor.forward({"x": OBS}, training=True) == 0).mean() < 0.6
    assert executor.forward({"x": OBS}).all()


@pytest.mark.parametrize(
    ("names", "sizes", "as_dict"),
    [
        (("action", "observation"), (2, 2), False),
        (("act_in", "x"), (2, 2), False),
        (("inputAction", "input-state"), (2, 2), False),
        (("u", "state"), (2, 2), True),
        ((None, None), (2, 3), False),
    ],
)
def test_a_critics_inputs_are_found_by_name_or_shape(names, sizes, as_dict):
    inputs = [keras.Input((size,), name=name) for name, size in zip(names, sizes, strict=True)]
    output = layers.Dense(1)(layers.Concatenate()(inputs))
    network = keras.Model(dict(zip(names, inputs, strict=True)) if as_dict else inputs, output)
    spec = symrl.EnvSpec(*(spaces.Box(-1, 1, (size,)) for size in sizes[::-1]))
    action, obs = OBS[:, :2], -OBS[:, -sizes[1] :]
    expected = network(dict(zip(names, (action, obs), strict=True)) if as_dict else [action, obs])
    got = symrl.ContinuousMLPQ(spec, network=network).get_qvals(obs, action)
    np.testing.assert_allclose(got, expected[:, 0], atol=1e-6)


@pytest.mark.parametrize("as_dict", [True, False])
def test_models_with_an_input_for_each_key_train_and_export(as_dict, tmp_path):
    space = spaces.Dict(
        speed=spaces.Box(-1, 1, (2, 2)), gear=spaces.Discrete(3), lane=spaces.Discrete(4), seed=0
    )

    def network(**more):
        shapes = more | {"speed": (2, 2), "lane": (), "gear": (3,)}
        inputs = {key: keras.Input(shape, name=key) for key, shape in shapes.items()}
        features = inputs | {"lane": layers.Embedding(4, 2)(inputs["lane"])}
        joined = layers.Concatenate()([layers.Flatten()(x) for x in features.values()])
        return keras.Model(inputs if as_dict else [*inputs.values()], layers.Dense(1)(joined))

    env, q = AnySpaces(space, UNIT), network(action=(1,))
    policy, critic = (
        symrl.DeterministicMLPPolicy(env, network=network()),
        symrl.ContinuousMLPQ(env, network=q),
    )
    obs = {
        "speed": OBS[:4, :2].reshape(2, 2, 2),
        "lane": np.array([3, 1]),
        "gear": np.array([0, 2]),
    }
    inputs = {"action": OBS[:2, :1], **obs, "gear": np.eye(3)[[0, 2]]}
    expected = q(inputs if as_dict else [*inputs.values()])[:, 0]
    np.testing.assert_allclose(critic.get_qvals(obs, OBS[:2, :1]), expected, atol=1e-6)
    agent = symrl.DDPG(env, policy=policy, critic=critic, warmup_steps=4, batch_size=4)
    path = agent.train(20, progress=False).export(tmp_path / "policy.onnx")
    np.testing.assert_allclose(
        run_export(path, "onnx", obs)["action"], agent.predict(obs), atol=1e-5
    )


def test_a_final_softmax_or_tanh_is_applied_once_unless_the_weights_learned_otherwise():
    soft, squashed = (
        model(outputs=2, activation="softmax"),
        model(layers.Dense(1), activation="tanh"),
    )
    choice = symrl.EnvSpec(SPEC.observation_space, spaces.Discrete(2))
    probs = symrl.CategoricalMLPPolicy(choice, network=soft).get_probs(OBS)
    np.testing.assert_allclose(probs, soft(OBS), atol=1e-6)
    policy = symrl.DeterministicMLPPolicy(PENDULUM, network=squashed)
    policy.set_state(state := policy.get_state())
    np.testing.assert_allclose(policy.get_actions(OBS), 2 * squashed(OBS), atol=1e-6)
    state["is_inferred"] = False  # as the first release saved it
    policy.set_state(state)
    np.testing.assert_allclose(policy.get_actions(OBS), 2 * tf.tanh(squashed(OBS)), atol=1e-6)


def stack(*frozen):
    middle = [layers.Dense(3, "tanh", trainable=depth not in frozen) for depth in range(3)]
    return symrl.DeterministicMLPPolicy(PENDULUM, network=model(*middle))


@pytest.mark.parametrize(("before", "after"), [((), (0,)), ((0,), (1,)), ((0, 2), ())])
def test_weights_stay_with_their_layers_whatever_is_frozen(before, after, tmp_path):
    agent = small("DDPG", "Pendulum-v1", policy=stack(*before)).train(20, progress=False)
    agent.save(tmp_path / "agent")
    symrl.save_state(tmp_path / "part", policy=agent.policy)
    loaded, bare = symrl.load(tmp_path / "agent", policy=stack(*after)), stack(*after)
    symrl.restore_state(tmp_path / "part", policy=bare)
    pairs = (
        (loaded.policy, agent.policy),
        (bare, agent.policy),
        (loaded.target_policy, agent.target_policy),
    )
    for new, old in pairs:
        np.testing.assert_allclose(new.get_actions(OBS), old.get_actions(OBS), atol=1e-6)
    fixed = {name: loaded.policy.params[name] for name in loaded.policy.graph.state}
    assert loaded.train(8, progress=False).updates > agent.updates and len(fixed) == 2 * len(after)
    assert all((loaded.policy.params[name] == value).all() for name, value in fixed.items())


def test_a_released_checkpoint_with_a_frozen_layer_and_rules_opens_whole(stored):
    def policy(trainable):
        middle = [layers.Dense(3, "tanh", trainable=trainable), layers.BatchNormalization()]
        middle += [layers.Dense(3, "tanh"), layers.Dropout(0.1), layers.Dense(3, "tanh")]
        return symrl.DeterministicMLPPolicy(PENDULUM, network=model(*middle))

    expected = np.load(stored / "FrozenKeras.npz")
    agent = symrl.load(stored / "FrozenKeras", policy=policy(False))
    np.testing.assert_allclose(agent.predict(expected["obs"]), expected["action"], atol=1e-5)
    before = dict(agent.policy.params)
    with symrl.eager():
        agent.train(16, progress=False)
    moved = [name for name in before if (agent.policy.params[name] != before[name]).any()]
    assert moved == [name for name in before if agent.policy.updater.optimizer_of(name)] != []
    # It draws other minibatches than its release did, so it only goes the same way.
    ways = [
        x - expected["action"] for x in (agent.predict(expected["obs"]), expected["action_later"])
    ]
    assert np.sum(ways[0] * ways[1]) > 0
    with pytest.raises(symrl.CheckpointError, match="other layers frozen"):
        symrl.load(stored / "FrozenKeras", policy=policy(True))


def test_a_layer_that_xla_cannot_compile_runs_without_it():
    env = AnySpaces(spaces.Box(5, 6, (3,), np.int64), spaces.Discrete(2))
    middle = layers.IntegerLookup(vocabulary=[5, 6]), layers.Embedding(3, 2), layers.Flatten()
    policy = symrl.CategoricalMLPPolicy(env, network=model(*middle, outputs=2))
    agent = small("PPO", env, policy=policy).train(16, progress=False)
    assert (agent.updates, agent.backend) == (1, "tensorflow")


@pytest.mark.parametrize("format", FORMATS)
def test_everyday_layers_export(format, tmp_path):
    network = model(
        layers.Dense(6, "gelu"),
        layers.Reshape((3, 2)),
        layers.Bidirectional(layers.GRU(2, return_sequences=True)),
        layers.LSTM(3),
        layers.Dense(4, "relu", dtype="mixed_float16"),
        dtype="mixed_bfloat16",
    )
    policy = symrl.DeterministicMLPPolicy(PENDULUM, network=network)
    exported = run_export(policy.export(tmp_path / "policy", format=format), format, OBS)["action"]
    np.testing.assert_allclose(exported, policy.get_actions(OBS), atol=1e-5)
    np.testing.assert_allclose(exported, 2 * np.tanh(np.float32(network(OBS))), atol=0.01)
    assert network.layers[-1].compute_dtype == "bfloat16" and not network.layers[3].unroll


def test_a_model_that_a_function_only_calls_has_to_be_frozen():
    network = model()
    with pytest.raises(symrl.InvalidInputError, match="trainable = False"):
        symrl.ValueMLP(SPEC, network=lambda params, obs: network(obs))
    network.trainable = False
    critic = symrl.ValueMLP(SPEC, network=lambda params, obs: network(obs))
    np.testing.assert_allclose(critic.get_values(OBS), network(OBS)[:, 0], atol=1e-6)


def test_a_normalization_layer_loads_with_its_statistics():
    def critic(data):
        (normalization := layers.Normalization()).adapt(data)
        return symrl.ValueMLP(SPEC, network=model(normalization))

    saved, fresh = critic(5 * OBS + 3), critic(OBS)
    fresh.set_state(saved.get_state())
    np.testing.assert_array_equal(fresh.get_values(OBS), saved.get_values(OBS))


def test_endings_that_scale_or_sum_to_one_are_applied_once():
    scaled = keras.Sequential([model(activation="tanh"), layers.Rescaling(2)])
    policy = symrl.DeterministicMLPPolicy(PENDULUM, network=scaled)
    np.testing.assert_allclose(policy.get_actions(OBS), scaled(OBS), atol=1e-6)
    soft = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")])
    got = symrl.CategoricalQ(PENDULUM, network=soft, atoms=3, limit=1).get_qvals(OBS, OBS[:, :1])
    expected = soft(np.hstack([OBS, OBS[:, :1]])).numpy() @ [-1, 0, 1]
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_a_gaussians_outputs_are_told_apart_by_name():
    obs = keras.Input((3,))
    spread, mean = layers.Dense(2, name="log_std")(obs), layers.Dense(2, name="mean")(obs)
    one, other = (
        symrl.GaussianMLPPolicy(SPEC, network=keras.Model(obs, outputs)).get_pdist(OBS)
        for outputs in ([spread, mean], [mean, spread])
    )
    np.testing.assert_array_equal(one, other)


def test_a_choice_reaches_an_embedding_as_a_number_and_a_turned_image_is_refused():
    network = keras.Sequential([layers.Embedding(4, 1), layers.Flatten()])
    critic = symrl.ValueMLP(symrl.EnvSpec(spaces.Discrete(4), UNIT), network=network)
    np.testing.assert_allclose(critic.get_values(np.arange(4)), network.weights[0][:, 0])
    image = keras.Input((2, 3), name="image")
    network = keras.Model({"image": image}, layers.Dense(1)(layers.Flatten()(image)))
    space = spaces.Dict(image=spaces.Box(0, 1, (3, 2)))
    with pytest.raises(symrl.InvalidInputError, match=r"has shape \(3, 2\)"):
        symrl.ValueMLP(symrl.EnvSpec(space, UNIT), network=network)


@pytest.mark.parametrize("name", ["PGPE", "PenaltyPPO"])
def test_an_agent_that_cannot_keep_batch_statistics_says_so(name):
    env = AnySpaces(SPEC.observation_space, spaces.Discrete(2))
    network = model(layers.BatchNormalization(), outputs=2)
    with pytest.raises(symrl.InvalidInputError, match=f"{name} (never|cannot keep)"):
        small(name, env, policy=symrl.CategoricalMLPPolicy(env, network=network))


@pytest.mark.parametrize(("squash", "scale"), [(False, 2), (True, 2), (True, 1)])
def test_a_gaussian_policy_bounds_its_means_once_but_an_older_one_stays_as_it_was(squash, scale):
    tanh = model(activation="tanh")
    network = keras.Sequential([tanh, layers.Rescaling(2)]) if scale == 2 else tanh
    policy = symrl.GaussianMLPPolicy(PENDULUM, network=network, squash=squash)
    policy.set_state(state := policy.get_state())
    np.testing.assert_allclose(policy.get_actions(OBS), 2 * tanh(OBS), atol=1e-5)
    state["is_inferred"] = False
    policy.set_state(state)
    twice = 2 * (np.tanh(network(OBS)) if squash else np.clip(network(OBS), -1, 1))
    np.testing.assert_allclose(policy.get_actions(OBS), twice, atol=1e-5)
