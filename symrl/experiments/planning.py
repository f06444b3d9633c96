"""From an agent's name and options to the checked record of a run. Quick to import."""

import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from symrl.checkpoint import classes
from symrl.checkpoint.migrations import with_former_options
from symrl.configs import CONFIGS, AgentConfig, RunOptions
from symrl.envs import wrappers
from symrl.errors import InvalidInputError, UsageError
from symrl.experiments import env_kwargs
from symrl.utils import checks
from symrl.utils.types import State


def find_algorithm(text: str) -> str | None:
    """ "module:Class" as it is, or a built-in name, given in any letter case and with - or _."""
    if re.fullmatch(r"[\w.]+:[^\W\d][\w.]*", text.strip()):
        return text.strip()
    folded = re.sub("[-_]", "", text.strip().lower())
    return next((name for name in CONFIGS if name.lower() == folded), None)


def algorithm(text: str) -> str:
    if (name := find_algorithm(text)) is None:
        raise checks.unknown("algorithm", text.lower(), [*map(str.lower, CONFIGS), "module:Class"])
    return name


def agent_class(name: str) -> Any:
    """Imports TensorFlow, and the module that the name may have."""
    from symrl.agents import Agent

    permit_import(name, allowed=True)
    return classes.find(algorithm(name), Agent, may_import=True)


def config_of(name: str) -> type[AgentConfig]:
    return CONFIGS.get(name) or agent_class(name).config_type


def permit_import(name: str | None, allowed: bool) -> None:
    """Lets "module:Name" find its module in the current directory, or refuses the import."""
    if classes.names_a_module(name):
        _permit(name, allowed)


def permit_wrappers(texts: Iterable[str], allowed: bool) -> bool:
    """Likewise for wrappers from outside Gymnasium. Returns whether there are any."""
    foreign = [*filter(wrappers.imports, texts)]
    for text in foreign:
        _permit(text, allowed)
    return bool(foreign)


def _permit(name: str | None, allowed: bool) -> None:
    if not allowed:
        raise UsageError(
            f"Making the saved {name!r} would import a module. If you trust it, add --allow-import."
        )
    if os.getcwd() not in sys.path:  # `python -m` puts it there, but a console script does not
        sys.path.insert(0, os.getcwd())


def check_name(name: str, algo: str, also: Iterable[str] = ()) -> None:
    """Refuses what is neither an option of this agent nor of a run."""
    known = [*config_of(algo).options(), *RunOptions.options(), *also]
    if name in known:
        return
    if owners := [other for other, kind in CONFIGS.items() if name in kind.options()]:
        raise InvalidInputError(f"{name} is an option of {', '.join(owners)}, not of {algo}.")
    raise checks.unknown("option", name, known)


def plan(given: State) -> State:
    """The record that starts a run, from `algo`, `env`, `env_kwargs`, `steps`, `eval_env`, options.

    It may have `wrappers`, and `origin`: the `path`, `config`, `steps` and `reset` to begin from.
    """
    kind, origin = config_of(given["algo"]), given.get("origin")
    own = {name: given[name] for name in kind.options() if name in given}
    if origin is None:
        config = kind.from_keywords(own)
    else:
        stored = {name: value for name, value in origin["config"].items() if name in kind.options()}
        config = kind.from_keywords(
            with_former_options(kind.completed(stored), kind.options())
        ).overridden(own)
    # The period divides a short run evenly, so that its final policy competes for `best` too.
    steps, has_target = given["steps"], given.get("target_return") is not None
    period = min(steps // min(max(steps // 1000, 1), 10), 5000 if has_target else 50_000)
    settings = {name: given[name] for name in RunOptions.options() if name in given}
    launch = {name: given[name] for name in ("algo", "env")}
    launch["env_kwargs"] = env_kwargs.to_record(given["env_kwargs"])
    launch |= {"wrappers": given["wrappers"]} if given.get("wrappers") else {}
    record = {
        "launch": launch | {"config": config.record()},
        "stated": [*own],  # the others may yet get defaults that suit the task
        "target_steps": steps + (origin["steps"] if origin else 0),
        "options": RunOptions.from_keywords({"eval_every": period} | settings).record(),
        "eval_env": given["eval_env"],
    }
    if origin:
        record["origin"] = {key: origin[key] for key in ("path", "reset", "steps")} | {
            "options": [*own]
        }
    return record
