"""What to type so that an interrupted run goes on."""

import shlex
from dataclasses import dataclass

from symrl.checkpoint.classes import names_a_module
from symrl.configs import RunOptions
from symrl.envs import wrappers as wrapping
from symrl.envs.sources import EnvSource
from symrl.training.run_directory import RunDirectory


@dataclass(frozen=True)
class ResumeHint:
    source: EnvSource
    home: str
    """The name of the agent's class."""
    unsaved: list[str]
    """The parts that a checkpoint cannot hold."""

    def __call__(self, run_dir: str, remaining: int, eval_env: object) -> str:
        source, record = self.source, RunDirectory(run_dir).record
        needed = self.unsaved + ([] if source.origin else ["env"])
        needed += ["wrappers"] * any(map(callable, source.wrappers))
        imports = names_a_module(source.id) or any(map(wrapping.imports, source.wrappers))
        are_named = isinstance(eval_env, str | None) and record.get("data") is not False
        has_curriculum = bool(record.get("has_curriculum"))
        if are_named and not (needed or has_curriculum) and "<locals>" not in self.home:
            imports = imports or any(map(names_a_module, (eval_env, self.home)))
            return f"Resume with: symrl resume {shlex.quote(run_dir)}" + " --allow-import" * imports
        arguments = "".join(f", {name}=..." for name in needed) + ", allow_import=True" * imports
        rest = f"{remaining}, run_dir={run_dir!r}" + ", eval_env=..." * (eval_env is not None)
        rest += ", callbacks=..." * has_curriculum
        usual = RunOptions().record()
        rest += "".join(f", {k}={x!r}" for k, x in record["options"].items() if x != usual[k])
        call = f"fit(..., {rest})" if "data" in record else f"train({rest})"
        return f"Resume with: symrl.load({run_dir!r}{arguments}).{call}"
