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
    seeds: int | None = None,
    grid: Mapping[str, Sequence[object]] | None = None,
    ranges: Mapping[str, Sequence[object]] | None = None,
    draws: int | None = None,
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
        seeds: How many seeds each setting gets; by default 5, or 1 with `ranges`.
        grid: Lists of values by the name of an agent's option, or by "env.KEY" for a keyword of the
            environment. Every combination is a setting.
        ranges: In place of a grid, a range for each such name: `("uniform", low, high)`,
            `("log", low, high)`, `("int", low, high)` or `("choice", a, b, ...)`. Optuna draws the
            settings, and poor trials stop early.
        draws: How many settings to draw; by default 20. A higher number goes on with a search.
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
    spans = grids.checked_ranges([*(ranges or {}).items()], algo)
    rows = runner.conduct(grids.plan(given, axes, spans, seeds, draws), out, parallel)
    return [row.values | row.scores for row in rows]
