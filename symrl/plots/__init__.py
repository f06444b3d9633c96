"""Pictures of runs and of episodes. Each is written to a file, and shown in a notebook."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from symrl.checkpoint.files import PathLike
from symrl.plots import curves, drawing, pictures, timelines
from symrl.plots.pictures import Picture
from symrl.utils import checks
from symrl.utils.spelling import counted

if TYPE_CHECKING:
    from symrl.agents import Agent
    from symrl.envs.sources import Environment

__all__ = ["Picture", "episodes", "overview", "plot"]


def plot(
    runs: PathLike | Iterable[PathLike],
    out: PathLike = "curves.png",
    *,
    metric: str | None = None,
    x: str = "steps",
) -> Picture:
    """Draws one metric of runs, and returns the `Picture`.

    Args:
        runs: One or more runs, or directories with runs below them. Those that differ only by seed
            become one line.
        out: The file to write: .png, .svg, .pdf or .jpg.
        metric: A column of `metrics.csv`; by default the return.
        x: The horizontal axis, "steps" or "seconds".
    """
    x, found = checks.choice("x", x, ("steps", "seconds")), curves.find_runs(runs)
    name = curves.choose_metric(found, metric)
    lines = curves.make_curves(found, name, x)
    drawn = [path for line in lines for path in line.paths]
    caption = [f"{name} of {counted(len(drawn), 'run')}."]
    caption += [f"Left out {x.path}, which has no {name}." for x in found if x.path not in drawn]
    return pictures.save(
        lambda figure: drawing.by_environment(figure, lines, name, x), out, "\n".join(caption)
    )


def overview(
    runs: PathLike | Iterable[PathLike], out: PathLike = "overview.png", *, x: str = "steps"
) -> Picture:
    """Draws the returns, losses, entropy, speed and other metrics of runs on one sheet.

    The arguments are those of `plot`, and it returns the `Picture`.
    """
    x, found = checks.choice("x", x, ("steps", "seconds")), curves.find_runs(runs)
    panels = {name: curves.make_curves(found, name, x) for name in curves.main_metrics(found)}
    drawn = {path for panel in panels.values() for line in panel for path in line.paths}
    caption = f"{counted(len(panels), 'metric')} of {counted(len(drawn), 'run')}."
    for name, text in curves.texts(found).items():
        caption += f"\nLeft out {name}, in which {text!r:.40} is no number."
    return pictures.save(lambda figure: drawing.by_metric(figure, panels, x), out, caption)


def episodes(
    agent: "Agent",
    out: PathLike = "episodes.png",
    *,
    episodes: int = 1,
    seed: int | None = 0,
    env: "Environment | None" = None,
) -> Picture:
    """Plays greedy episodes, and draws each step with the critic's estimate of it.

    Args:
        agent: The agent that plays.
        out: The file to write, as for `plot`.
        episodes, seed, env: As for `agent.evaluate`, with at most 6 episodes.

    Returns:
        The `Picture`.
    """
    out, count = pictures.checked(out), checks.integer("episodes", episodes, at_most=6)
    played = [*agent.record(count, seed=seed, env=env)]
    values, gamma = [*map(agent.critic_values, played)], agent.config.gamma
    caption = f"{counted(count, 'episode')} of {type(agent).__name__}."
    return pictures.save(lambda figure: timelines.draw(figure, played, values, gamma), out, caption)
