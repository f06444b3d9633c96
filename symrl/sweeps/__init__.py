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
    """Trains `seeds` runs of each combination in `grid`, or goes on with those in `out`.

    `agent` is a class that a new process can import, or its name. `options` are those of the
    agent and of `train`; `grid` may vary the former, and "env.KEY" for the environment's. Returns
    the rows of `summary.csv`, the best first.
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
