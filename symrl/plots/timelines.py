"""Draws episodes over time, each in a column."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from symrl.experience import generalized_advantages
from symrl.plots.pictures import COLORS
from symrl.utils import nests
from symrl.utils.images import sides
from symrl.utils.types import State

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_NUMBERS = 512  # of a leaf; a larger one with two axes is an image
_STILLS = 6


def draw(
    figure: "Figure", episodes: Sequence[State], values: Sequence[np.ndarray | None], gamma: float
) -> None:
    """`values` are the critic's, if there is one."""
    panels = [_panels(episode) for episode in episodes]
    rows = len(panels[0]) + 2
    figure.set_size_inches(max(9, 5.5 * len(episodes)), 1.9 * rows)
    grid = figure.subplots(rows, len(episodes), sharex="col", sharey="row", squeeze=False)
    for i, (episode, column) in enumerate(zip(episodes, grid.T, strict=True)):
        reward, is_last = episode["reward"], i == len(episodes) - 1
        ending = "to its end" if episode["terminated"][-1] else "to a time limit"
        title = f"Episode {i + 1}: return {reward.sum():,.5g}, {len(reward):,} steps {ending}"
        column[0].set_title(title, fontsize=10)
        for axes, (name, numbers) in zip(column, panels[i].items(), strict=False):
            _show(axes, numbers, is_last)
            axes.set_ylabel(name if i == 0 else "")
        _show(column[-2], reward[:, None], has_key=False)
        _compare(column[-1], episode, values[i], gamma)
        column[-1].set(xlabel="Step", xlim=(0, len(reward)))
    grid[-2, 0].set_ylabel("Reward")
    grid[-1, 0].set_ylabel(f"Return, discount {gamma:g}")
    figure.align_ylabels()


def returns_to_go(reward: np.ndarray, gamma: float) -> np.ndarray:
    none = np.zeros(len(reward), bool)
    zeros = np.zeros(len(reward))
    return generalized_advantages(reward, zeros, zeros, none, none, gamma=gamma, gae_lambda=1)


def _panels(episode: State) -> dict[str, np.ndarray]:
    """Numbers as `(T, n)` and images as `(T, height, width)`. Many leaves share a panel."""
    panels = {}
    for path, leaf in nests.leaves({"Observation": episode["obs"]}):
        name = nests.label(path[1:]) or "Observation"
        is_image = leaf.ndim > 2 and leaf[0].size > _MAX_NUMBERS
        if is_image:  # grey, and of all frames of a stack
            others = [i + 1 for i in range(leaf.ndim - 1) if i not in sides(leaf.shape[1:])]
            stills = leaf[np.linspace(0, len(leaf) - 1, _STILLS).astype(int)]
            panels[name] = stills.mean(axis=tuple(others))
        else:
            panels[name] = leaf.reshape(len(leaf), -1)
    if len(panels) > 4:
        flat = [panels.pop(name) for name in [*panels] if panels[name].ndim == 2]
        panels |= {"Observation": np.hstack(flat)} if flat else {}
    return panels | {"Action ": episode["action"].reshape(len(episode["action"]), -1)}


def _show(axes: "Axes", numbers: np.ndarray, has_key: bool) -> None:
    if numbers.ndim == 3:
        axes.set(yticks=[], frame_on=False)
        axes.grid(visible=False)
        for i, still in enumerate(numbers):
            inset = axes.inset_axes((i / _STILLS, 0, 0.97 / _STILLS, 1))
            inset.imshow(still, cmap="gray")
            inset.set_axis_off()
    elif numbers.shape[1] <= len(COLORS):
        edges = np.arange(len(numbers) + 1)
        for i, line in enumerate(numbers.T):
            axes.stairs(line.astype(float), edges, baseline=None, color=COLORS[i], label=str(i))
        axes.locator_params("y", integer=numbers.dtype.kind != "f", min_n_ticks=1)
        if has_key and numbers.shape[1] > 1:
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), labelspacing=0.2)
    else:  # each row in a range of its own, or the largest would hide the others
        numbers = numbers.astype(float)
        scaled = (numbers - numbers.min(0)) / np.maximum(np.ptp(numbers, axis=0), 1e-30)
        extent = (0, len(numbers), numbers.shape[1] - 0.5, -0.5)
        image = axes.imshow(scaled.T, aspect="auto", extent=extent, interpolation="nearest")
        axes.grid(visible=False)
        axes.locator_params("y", integer=True)
        if has_key:
            bar = axes.figure.colorbar(image, axes.inset_axes((1.01, 0, 0.015, 1)))
            bar.set_ticks([0, 1], labels=["row's least", "row's most"], fontsize=8)


def _compare(axes: "Axes", episode: State, values: np.ndarray | None, gamma: float) -> None:
    cut = "" if episode["terminated"][-1] else ", up to the time limit"
    followed = returns_to_go(episode["reward"], gamma)
    axes.plot(followed, color=COLORS[0], label=f"What followed{cut}")
    if values is not None:
        axes.plot(values, color=COLORS[1], label="The critic's estimate")
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.35), ncols=2, borderaxespad=0)
