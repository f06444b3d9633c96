"""What typed text means: a number, or a name that was mistyped."""

import contextlib
import difflib
from collections.abc import Iterable

# Each of our options, then what Stable-Baselines3, CleanRL, RLlib and Spinning Up call it.
_ELSEWHERE = """
    rollout_steps n_steps num_steps steps_per_epoch rollout_fragment_length
    n_step n_steps nstep
    policy_lr learning_rate lr actor_lr pi_lr
    critic_lr q_lr vf_lr qf_learning_rate
    replay_capacity buffer_size replay_size
    warmup_steps learning_starts start_steps update_after
    update_every train_freq train_frequency
    updates_per_step gradient_steps utd_ratio
    hidden net_arch policy_kwargs hidden_sizes fcnet_hiddens
    epochs n_epochs update_epochs num_epochs num_sgd_iter
    entropy_weight ent_coef entropy_coeff
    initial_temperature ent_coef alpha
    clip_range clip_coef clip_ratio clip_param
    exploration_noise action_noise act_noise
    target_noise target_policy_noise policy_noise
    policy_delay policy_frequency
    gae_lambda lam
    hindsight n_sampled_goal replay_buffer_class her
    epsilon exploration_fraction exploration_initial_eps exploration_final_eps
    tau target_update_interval target_network_frequency
    sde_steps use_sde sde_sample_freq
    activation activation_fn
    initial_std log_std_init
    value_weight vf_coef
    memory_size lstm_hidden_size
    memory use_lstm
    encoder features_extractor_class
    n_envs num_envs
    steps total_timesteps timesteps
    progress verbose progress_bar
    tensorboard tensorboard_log
    eval_every eval_freq
    eval_episodes n_eval_episodes
    checkpoint_every save_freq
"""


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` stands for elsewhere, or is close to. Both may be flags."""
    plain = {word.lstrip("-").replace("-", "_"): word for word in known}
    wanted = name.lstrip("-").replace("-", "_")
    lines = map(str.split, _ELSEWHERE.strip().splitlines())
    meant = [ours for ours, *theirs in lines if wanted in theirs and ours in plain]
    found = meant or difflib.get_close_matches(wanted, plain, n=1)
    return plain[found[0]] if found else None


def number(text: object) -> object:
    """The number that text spells. Anything else stays as it is, for a check to refuse by name."""
    if isinstance(text, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(text)
    return text


def fold(name: str) -> str:
    """A name that was given in any letter case, and with `-` for `_`."""
    return name.strip().lower().replace("-", "_")


def counted(count: int, noun: str) -> str:
    """Such as "1 run" or "1,000 runs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
