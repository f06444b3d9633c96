"""Joins the built-in agents to the training loop, and to remote workers."""

import shlex
from typing import Any

from symrl.agents.assembly import recipe_of
from symrl.distributed.collector import RemoteCollector
from symrl.distributed.worker import Order, Program
from symrl.experience.collecting import Collector, open_collector
from symrl.experience.environments import names_a_module
from symrl.training import Trainer


class AgentTrainer(Trainer):
    """Feeds a built-in agent the collector's steps, which are checked already."""

    agent: Any

    def _make_collector(self) -> Collector:
        config, dtype = self.agent.config, self.agent.policy.dtype
        if not config.workers or not self.source.can_make:
            return open_collector(self.source, config.n_envs, config.seed, dtype)
        learner = _Learner(self.agent)
        return RemoteCollector(
            self.source, config.n_envs, config.workers, config.seed, dtype, learner
        )

    def _hooks(self) -> tuple[Any, Any]:
        return self.agent._explore, self.agent._record

    def _save(self, path: Any, replay: bool) -> bool:
        self.agent.save(path, replay=replay)
        return True

    def _resume_advice(self, run_dir: str, remaining: int, eval_env: Any) -> str:
        agent, origin = self.agent, self.source.origin
        needed = [
            k
            for k in agent._part_names
            if getattr(agent, k) is not None and not recipe_of(getattr(agent, k))["part"]
        ]
        needed += [] if origin else ["env"]
        imports = names_a_module(self.source.id)
        if not needed and (eval_env is None or isinstance(eval_env, str)):
            permission = " --allow-import" if imports or names_a_module(eval_env) else ""
            return f"Resume with: symrl resume {shlex.quote(run_dir)}{permission}"
        arguments = "".join(f", {name}=..." for name in needed) + ", allow_import=True" * imports
        rest = f"{remaining}, run_dir={run_dir!r}" + ", eval_env=..." * (eval_env is not None)
        return f"Resume with: symrl.load({run_dir!r}{arguments}).train({rest})"


class _Learner:
    """A built-in agent as its workers see it."""

    def __init__(self, agent: Any) -> None:
        self._agent, self.explorer, self.end_episode = agent, agent._explorer, agent.end_episode
        self.overlaps = agent.replay is not None  # off-policy agents can learn from an older policy

    def program(self, rows: int) -> Program:
        return self._agent._actor(rows).backend

    def order(self, position: int) -> Order:
        agent = self._agent
        self.explorer.acts_randomly = agent._acts_randomly(position)
        values = [cell.array() for cell in agent.policy.params._cells]
        return Order(agent._block_steps(), values, self.explorer.get_settings())
