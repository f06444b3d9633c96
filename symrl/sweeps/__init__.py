"""Several seeds of several settings, on Ray Tune."""

from collections.abc import Mapping, Sequence

from symrl.checkpoint import classes
from symrl.checkpoint.files import PathLike
from symrl.experiments import planning
from symrl.sweeps import grid as grids
from symrl.utils import checks

__all__ = ["sweep"]


def sweep(
    agent: str | type,
    env: str,
    *,
    steps: int,
    out: PathLike,
    seeds: int = grids.SEEDS,
    grid: Mapping[str, Sequence[object]] | None = None,
    parallel: int | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    wrappers: Sequence[str] = (),
    eval_env: str | None = None,
    **options: object,
) -> list[dict[str, object]]:
    """Trains several seeds of each setting on Ray Tune, or goes on with the sweep in `out`.

    Args:
        agent: A class that a new process can import, or its name.
        env: The id of the environment.
        steps: The environment steps of each trial.
        out: The sweep's directory.
        seeds: How many seeds each setting gets.
        grid: Lists of values by the name of an agent's option, or by "env.KEY" for a keyword of the
            environment. Every combination is a setting.
        parallel: The most trials at once; by default one for each of Ray's CPUs.
        env_kwargs, wrappers, eval_env, **options: As for the agent and its `train`.

    Returns:
        The rows of `summary.csv` as dicts, the best first.
    """
    from symrl.sweeps import runner

    algo = planning.algorithm(agent if isinstance(agent, str) else classes.name_of(agent))
    for name in options:
        planning.check_name(name, algo)
    task = {"algo": algo, "env": env, "env_kwargs": dict(env_kwargs or {}), "eval_env": eval_env}
    given = options | task | {"steps": checks.integer("steps", steps), "wrappers": [*wrappers]}
    axes = grids.checked_axes([*(grid or {}).items()], algo)
    rows = runner.conduct(grids.plan(given, axes, seeds), out, parallel)
    return [row.values | row.scores for row in rows]
