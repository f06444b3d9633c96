"""A sweep from its last checks to its table and plot."""

import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from symrl.checkpoint import files
from symrl.checkpoint.classes import names_a_module
from symrl.configs import CONFIGS, OffPolicyConfig, SHACConfig
from symrl.distributed import cluster
from symrl.envs.sources import EnvSource, require_spec
from symrl.errors import UsageError
from symrl.experiments import env_kwargs, running
from symrl.experiments.planning import permit_import, permit_wrappers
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
    with directory.claim(path, sweep):
        search = Search(sweep, path) if sweep.ranges else None
        runs = directory.runs_of(path, sweep.trials)
        total = max(len(runs), sweep.draws * len(sweep.seeds))
        if (count := len(runs) - len(pending := _unfinished(runs))) < total:
            done = f", of which {count:,} finished" if count else ""
            print(f"The sweep in {path} has {counted(total, 'trial')}{done}.", file=sys.stderr)
            try:
                _train(sweep, path, pending, search, total - len(runs), parallel)
            except (KeyboardInterrupt, SystemExit):
                print("Stopped. Run the same command again to go on.", file=sys.stderr)
                raise
        failed = _unfinished(runs := directory.runs_of(path, sweep.trials))
        finished = {name: curves.read_run(runs[name].path) for name in runs if name not in failed}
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


def _check_environments(records: Iterable[State]) -> None:
    """Finds what can be found without TensorFlow, once for each variant of the environment."""
    for record in {json.dumps(one["launch"]["env_kwargs"]): one for one in records}.values():
        launch, eval_env = record["launch"], record["eval_env"]
        kwargs, wrappers = env_kwargs.from_record(launch["env_kwargs"]), launch.get("wrappers", [])
        spec = _spec(launch["env"], kwargs, wrappers)
        if issubclass(CONFIGS.get(launch["algo"], object), OffPolicyConfig | SHACConfig):
            continuous_bounds(launch["algo"], spec.action_space, float)
        if eval_env not in (None, launch["env"]):
            require_spec(_spec(eval_env, {}, wrappers), spec, "The evaluation environment")


def _spec(env: str, kwargs: Mapping[str, object], wrappers: list[str]) -> EnvSpec:
    permit_import(env, allowed=True)
    permit_wrappers(wrappers, allowed=True)
    source = EnvSource(env, kwargs, wrappers)
    source.close()
    return source.spec


def _unfinished(runs: Mapping[str, RunDirectory]) -> dict[str, RunDirectory]:
    return {name: run for name, run in runs.items() if not running.is_over(RunDirectory(run.path))}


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
