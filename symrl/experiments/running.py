"""Starts and resumes runs."""

import contextlib
import dataclasses
import functools
import math
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from symrl.checkpoint import checkpoints, files, migrations
from symrl.checkpoint.classes import names_a_module
from symrl.configs import AgentConfig, RunOptions
from symrl.envs.sources import EnvSource
from symrl.errors import CheckpointError, UsageError
from symrl.experiments import planning, rewards
from symrl.experiments.records import Launch
from symrl.training.reporting import Callbacks
from symrl.training.run_directory import LOCK, RECORD, RunDirectory
from symrl.utils import checks
from symrl.utils.types import State

if TYPE_CHECKING:  # TensorFlow starts only once the run is recorded
    from symrl.agents import Agent


def start(path: files.PathLike, record: State) -> None:
    """Writes the record before TensorFlow starts, so that a run killed at once still resumes."""
    run = RunDirectory(path)
    with files.writing(run.path):
        made = [folder for folder in (run.path, *run.path.parents) if not folder.exists()]
    run.create(**record)
    launch, eval_env, imports = Launch.of_record(run), record["eval_env"], False
    try:
        imports = planning.permit_wrappers(launch.text_wrappers(), allowed=True)
        for env in (launch.env, eval_env):
            planning.permit_import(env, allowed=True)
        with _construct(launch, record, {}) as agent:
            _record_config(run, agent)
            _train(agent, run, record["target_steps"] - launch.steps, record["options"])
    except Exception:
        if not run.checkpoints():  # so that the corrected command can have the same directory
            remove(run, made)
        raise
    except KeyboardInterrupt:
        if not run.checkpoints():
            imports |= any(map(names_a_module, (launch.algo, launch.env, eval_env)))
            command = f"symrl resume {shlex.quote(str(run.path))}" + " --allow-import" * imports
            print(f"Stopped before the first step. Resume with: {command}", file=sys.stderr)
        raise


def imitate(path: files.PathLike, record: State, data: str, options: State) -> None:
    """Clones `data` into the agent of a planned run, whose steps are epochs, and saves that."""
    run = RunDirectory(path := files.as_path(path))
    run.record = record  # which is not written
    launch = Launch.of_record(run)
    if path.exists() and (not path.is_dir() or files.names_in(path)):
        raise UsageError(f"{path} is not empty. Give the agent a directory of its own.")
    planning.permit_wrappers(launch.text_wrappers(), allowed=True)
    planning.permit_import(launch.env, allowed=True)
    with _construct(launch, record, {}) as agent:
        epochs = record["target_steps"] - launch.steps
        agent.imitate(data, epochs, progress=record["options"]["progress"], **options).save(path)


def resume(
    path: files.PathLike,
    more: int | None,
    allow_import: bool,
    callbacks: Callbacks = (),
    /,
    **overrides: object,
) -> None:
    """Trains to the run's target, or `more` steps beyond its newest checkpoint.

    `overrides` are options of the agent, and `target_return`.
    """
    more = None if more is None else checks.integer("steps", more)
    run = RunDirectory.existing(path)
    with checkpoints.restoring(str(run.path / RECORD)):
        target = checks.integer("target_steps", run.record["target_steps"], at_least=0)
        settings = RunOptions.from_keywords(run.record["options"])
    run.set_aside_damaged()
    reached = max(run.checkpoints(), default=0)
    if more is None and is_over(run):
        state = "is finished" if reached >= target else "was stopped early"
        print(f"The run in {run.path} {state}, at step {reached:,}. To train on, add --steps N.")
        return

    is_new = not run.checkpoints() and "launch" in run.record and "identity" not in run.record
    launch = (
        Launch.of_record(run) if is_new else Launch.of_checkpoint(run.path, "data" in run.record)
    )
    if launch.env is None or run.record.get("eval_env") is False:
        raise UsageError(
            f"The run in {run.path} was not given its environments as ids. Resume it in Python, "
            "with symrl.load(path, env=...)."
        )
    if run.record.get("has_curriculum"):
        raise UsageError(
            f"The run in {run.path} has a curriculum, which a file cannot hold. Resume it in "
            "Python, with symrl.load(path).train(...) and its callbacks."
        )
    if run.record.get("data") is False:
        raise UsageError(
            f"The run in {run.path} was not given its data by name. Resume it in Python, with "
            "symrl.load(path).fit(data, ...)."
        )
    for env in (launch.algo, launch.env, run.record.get("eval_env")):
        planning.permit_import(env, allow_import)
    planning.permit_wrappers(launch.text_wrappers(), allow_import)
    if "target_return" in overrides:
        goal: State = {"target_return": overrides.pop("target_return")}
    else:
        goal = {"target_return": _kept_goal(run, launch, settings.target_return, more)}
    settings = dataclasses.replace(settings, **goal)
    print(f"Resuming {run.path} from step {reached:,}.", flush=True)
    if is_new:
        agent = _construct(launch, run.record, overrides)
        _record_config(run, agent)
    else:
        from symrl.agents import load

        options: State = {"allow_import": allow_import, **overrides}
        agent = load(run.path, **options)
    with agent:
        if reached and agent.replay is not None and not settings.save_replay:
            print("This run saves no replay, so it collects steps anew before it updates again.")
        _train(
            agent,
            run,
            more or max(target - launch.steps, 0),
            settings.record() | {"callbacks": callbacks},
        )


def _kept_goal(
    run: RunDirectory, launch: Launch, goal: float | None, more: int | None
) -> float | None:
    """The run's target return, if that still holds."""
    if goal is None:
        return None
    is_former = migrations.scored_wrapped_rewards(run.record["options"])
    is_comparable = is_former or "best_task" in run.record  # else only the goal is in today's units
    if more is not None and is_comparable and run.record.get("best_return", -math.inf) >= goal:
        print(f"The target return of {goal:g} was reached, and no longer stops the run.")
        return None
    if is_former and (wrapper := rewards.changing_wrapper(launch, run.record.get("eval_env"))):
        raise UsageError(
            f"An earlier symrl stored this run's target return of {goal:g} for the rewards that "
            f"leave the wrapper {wrapper}, but returns are now the task's own. Give it in those "
            "units with --target-return X, or drop it with --target-return none."
        )
    return goal


def is_over(run: RunDirectory, target: int | None = None) -> bool:
    """Whether a checkpoint holds the target, by default the run's own, or its early stop."""
    with checkpoints.restoring(str(run.path / RECORD)):
        end = run.record.get("stopped_at") or target or run.record["target_steps"]
        reached = max(run.checkpoints(), default=0)
        return reached >= end and reached != run.record.get("unreported")


def load_for_acting(path: Path, allow_import: bool) -> "Agent":
    """The agent without its replay, on the CPU whatever it was trained on."""
    from symrl.agents import load

    if allow_import:
        planning.permit_import(Launch.of_checkpoint(path).algo, allowed=True)
    placement: State = {"device": "cpu", "backend": "auto"}
    return load(path, reset="replay", acting_only=True, allow_import=allow_import, **placement)


def age(agent: "Agent") -> str:
    """One that has learned only from data has taken no step."""
    is_offline = agent.updates and not agent.steps
    return f"update {agent.updates:,}" if is_offline else f"step {agent.steps:,}"


def _construct(launch: Launch, record: State, overrides: State) -> "Agent":
    if planning.find_algorithm(launch.algo) != launch.algo:
        raise CheckpointError(f"The run names {launch.algo!r}, which is no agent of this symrl.")
    wrappers, origin = launch.text_wrappers(), record.get("origin")
    EnvSource(
        launch.env, launch.env_kwargs, wrappers
    ).close()  # a typo need not wait for TensorFlow
    kind, task = planning.agent_class(launch.algo), {"env_kwargs": launch.env_kwargs} | overrides
    task |= {"wrappers": wrappers} if wrappers or origin else {}
    if origin is not None:
        options = {name: launch.config[name] for name in origin["options"]} | task
        return kind.load(origin["path"], env=launch.env, reset=origin["reset"], **options)
    stated = record.get("stated", launch.config)  # a record without the list meant every value
    options = {k: x for k, x in launch.config.items() if k in stated}
    return kind(launch.env, **_former_defaults(kind.config_type, launch, options) | options | task)


def _former_defaults(kind: type[AgentConfig], launch: Launch, stated: State) -> State:
    """The run's values of the options whose defaults have changed since it was planned."""
    stored = migrations.with_former_options(kind.completed(launch.config), kind.options())
    then = kind.from_keywords({k: x for k, x in stored.items() if k in kind.options()}).record()
    now = kind.from_keywords(stated).record()
    return {name: value for name, value in then.items() if value != now[name]}


def _record_config(run: RunDirectory, agent: "Agent") -> None:
    """Some defaults depend on the task, and so were not known to the plan."""
    launch = run.record["launch"]
    # With the same names as the runs that were planned with it, so that plots group them.
    config = {k: x for k, x in agent.config.record().items() if k in launch["config"]}
    run.update(launch=launch | {"config": config})


def _train(agent: "Agent", run: RunDirectory, steps: int, settings: State) -> None:
    learn = (
        functools.partial(agent.fit, run.record["data"]) if "data" in run.record else agent.train
    )
    learn(steps, run_dir=run.path, eval_env=run.record.get("eval_env"), **settings)
    record = RunDirectory(run.path).record
    goal = math.inf if settings["target_return"] is None else settings["target_return"]
    outcome = "Stopped early" if record["stopped_at"] else "Finished"
    if record["stopped_at"] and record.get("best_return", -math.inf) >= goal:
        outcome = "Reached the target return"
    print(f"{outcome} at step {max(run.checkpoints()):,}. The run is in {run.path}.")
    if "best_return" in record:
        print(f"Best mean return: {record['best_return']:,.1f}, at step {record['best_steps']:,}.")


def remove(run: RunDirectory, folders: list[Path]) -> None:
    """Takes back a run that has no checkpoint, and then each of `folders` if it is empty."""
    with contextlib.suppress(OSError):
        (run.path / RECORD).unlink()
        (run.path / LOCK).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # a failed first save leaves these empty
            run.checkpoint_path(0).rmdir()
            run.checkpoint_path(0).parent.rmdir()
        for folder in folders:
            folder.rmdir()
