"""A sweep from its last checks to its table and plot."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from symrl.checkpoint import files, migrations
from symrl.checkpoint.classes import names_a_module
from symrl.configs import CONFIGS, OffPolicyConfig, SHACConfig
from symrl.distributed import cluster
from symrl.envs.sources import EnvSource, require_spec
from symrl.errors import UsageError
from symrl.experiments import env_kwargs, rewards, running
from symrl.experiments.planning import permit_import, permit_wrappers
from symrl.experiments.records import Launch
from symrl.plots import curves, plot
from symrl.sweeps import directory, summary
from symrl.sweeps.grid import Sweep
from symrl.sweeps.search import Search
from symrl.training.run_directory import RunDirectory
from symrl.utils import checks
from symrl.utils.spaces import EnvSpec, continuous_bounds
from symrl.utils.spelling import counted
from symrl.utils.types import State

_DRAWN_CURVES = 8  # of a search, the best


def conduct(sweep: Sweep, path: files.PathLike, parallel: int | None) -> list[summary.Row]:
    """Trains what is not finished, and then reports on all that is."""
    path = files.as_path(path)
    parallel = None if parallel is None else checks.integer("parallel", parallel)
    checks.optional_module("matplotlib", extra="plot")  # now, not after hours of training
    _check_environments(sweep.examples)
    steps = sweep.identity["steps"]
    with directory.claim(path, sweep) as stored:
        search = Search(sweep, path) if sweep.ranges else None
        runs = directory.runs_of(path, sweep.trials)
        total = max(len(runs), sweep.draws * len(sweep.seeds))
        pending = _unfinished(runs, steps)
        if migrations.scored_wrapped_rewards(stored):
            _require_one_unit(sweep, path, runs.values(), is_finished=not pending)
        for run in pending.values():
            if run.record["target_steps"] != steps:  # `symrl resume --steps` has moved it
                run.update(target_steps=steps)
        if (count := len(runs) - len(pending)) < total:
            done = f", of which {count:,} finished" if count else ""
            print(f"The sweep in {path} has {counted(total, 'trial')}{done}.", file=sys.stderr)
            try:
                _train(sweep, path, pending, search, total - len(runs), parallel)
            except (KeyboardInterrupt, SystemExit):
                print("Stopped. Run the same command again to go on.", file=sys.stderr)
                raise
        failed = _unfinished(runs := directory.runs_of(path, sweep.trials), steps)
        finished = {x: directory.read_trial(path / x, steps) for x in runs if x not in failed}
        rows = _report(sweep, path, finished) if finished else []
        if failed:
            message = (
                f"{len(failed):,} of {counted(len(runs), 'trial')} failed, for the reasons above. "
                "The same command tries them again."
            )
            if not (search and finished):  # a search is meant to try what may fail
                raise UsageError(message)
            print(message, file=sys.stderr)
    return rows


def _variants(records: Iterable[State]) -> Iterator[tuple[Launch, str | None]]:
    """A launch and its `eval_env`, for each variant of the environment."""
    for record in {json.dumps(one["launch"]["env_kwargs"]): one for one in records}.values():
        kwargs = env_kwargs.from_record(record["launch"]["env_kwargs"])
        yield Launch(**record["launch"] | {"env_kwargs": kwargs}), record["eval_env"]


def _check_environments(records: Iterable[State]) -> None:
    """Finds what can be found without TensorFlow."""
    for launch, eval_env in _variants(records):
        spec = _spec(str(launch.env), launch.env_kwargs, wrappers := launch.text_wrappers())
        if issubclass(CONFIGS.get(launch.algo, object), OffPolicyConfig | SHACConfig):
            continuous_bounds(launch.algo, spec.action_space, float)
        if eval_env is not None and eval_env != launch.env:
            require_spec(_spec(eval_env, {}, wrappers), spec, "The evaluation environment")


def _spec(env: str, kwargs: Mapping[str, object], wrappers: list[str]) -> EnvSpec:
    permit_import(env, allowed=True)
    permit_wrappers(wrappers, allowed=True)
    source = EnvSource(env, kwargs, wrappers)
    source.close()
    return source.spec


def _unfinished(runs: Mapping[str, RunDirectory], steps: int) -> dict[str, RunDirectory]:
    return {k: run for k, run in runs.items() if not running.is_over(RunDirectory(run.path), steps)}


def _require_one_unit(
    sweep: Sweep, path: Path, runs: Iterable[RunDirectory], is_finished: bool
) -> None:
    """For a sweep whose first scores were taken outside the wrappers."""
    if is_finished and all(migrations.scored_wrapped_rewards(x.record["options"]) for x in runs):
        return
    for launch, eval_env in _variants(sweep.examples):
        if wrapper := rewards.changing_wrapper(launch, eval_env):
            raise UsageError(
                f"An earlier symrl began the sweep in {path}, and scored the rewards that leave "
                f"the wrapper {wrapper}. Scores are now the task's own, and the two cannot be "
                "ranked together. Finish it with that release, or choose a new directory."
            )


def _train(
    sweep: Sweep,
    path: Path,
    runs: Mapping[str, RunDirectory],
    search: Search | None,
    undrawn: int,
    parallel: int | None,
) -> None:
    cluster.imported("ray.tune")
    from symrl.sweeps import ray_tune

    records = sweep.examples
    ray_tune.run(
        path,
        ray_tune.Queue(path, runs, search, undrawn),
        steps=sweep.identity["steps"],
        envs=[sweep.identity[key] for key in ("env", "eval_env") if sweep.identity[key]],
        parallel=parallel,
        gpu=any(record["launch"]["config"]["device"].startswith("gpu") for record in records),
        # The command line vouches for a module, and a file in the directory does not.
        allow_import=permit_wrappers(sweep.identity["wrappers"], allowed=True)
        or any(names_a_module(sweep.identity[key]) for key in ("algo", "env", "eval_env")),
        progress=records[0]["options"]["progress"],
    )


def _report(sweep: Sweep, path: Path, finished: Mapping[str, curves.Run]) -> list[summary.Row]:
    table, picture = path / "summary.csv", path / "curves.png"
    rows = summary.tabulate(sweep.settings, finished, is_search=bool(sweep.ranges))
    summary.show(rows)
    summary.save(rows, table)
    shown = [
        x for x in sweep.settings if any(x.values is row.values for row in rows[:_DRAWN_CURVES])
    ]
    shown = shown if sweep.ranges else sweep.settings
    names = [name for one in shown for name in one.trials if name in finished]
    plot([finished[name].path for name in names], picture)
    print(f"Wrote {table} and {picture}.")
    return rows
