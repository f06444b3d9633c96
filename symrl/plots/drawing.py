"""Draws learning curves: one metric for each environment, or all metrics on one sheet."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from symrl.plots.curves import Curve
from symrl.plots.pictures import COLORS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MARKERS = ("", "o", "s", "^", "D", "v", "x")
_AXES = {
    "steps": "Environment steps",
    "seconds": "Seconds of training",
    "eval_return": "Evaluation return",
    "episode_return": "Training return",
    "steps_per_second": "Steps per second",
}


def by_environment(figure: "Figure", curves: Sequence[Curve], metric: str, x: str) -> None:
    panels: dict[str, list[Curve]] = {}
    for curve in curves:
        panels.setdefault(curve.env.lower(), []).append(curve)
    labels = list(dict.fromkeys(curve.label for curve in curves))
    columns = math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    height = 4 + 0.2 * max(map(len, panels.values()))  # each legend lies below its panel
    figure.set_size_inches(7 * columns, height * rows)
    for place, panel in enumerate(panels.values(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        lines = [_draw(axes, curve, labels.index(curve.label)) for curve in panel]
        axes.set(title=panel[0].env, xlabel=_AXES[x], ylabel=_AXES.get(metric, metric))
        _scale(axes, x)
        texts = [_legend(curve) for curve in panel]
        axes.legend(lines, texts, loc="upper left", bbox_to_anchor=(0, -0.14), borderaxespad=0)


def by_metric(figure: "Figure", panels: Mapping[str, Sequence[Curve]], x: str) -> None:
    groups = {(curve.env, curve.label): curve for panel in panels.values() for curve in panel}
    columns = min(len(panels), 3 if len(panels) <= 9 else 4)
    rows = math.ceil(len(panels) / columns)
    figure.set_size_inches(3.8 * columns, 2.4 * rows + 0.4 + 0.2 * len(groups))
    lines, first = {}, None
    for place, (metric, panel) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, sharex=first)
        first = first or axes
        for curve in panel:
            key = curve.env, curve.label
            lines[key] = _draw(axes, curve, [*groups].index(key))
        axes.set_title(_AXES.get(metric, metric), fontsize=10)
        axes.set_xlabel(_AXES[x] if place > len(panels) - columns else "")
        if metric.endswith(("loss", "second")) and _spans_decades(panel):
            axes.set_yscale("log")  # or the start would flatten all the rest
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.tick_params(which="minor", labelleft=False)
    _scale(axes, x)
    texts = [f"{groups[key].env}: {_legend(groups[key])}".removeprefix(": ") for key in lines]
    figure.legend([*lines.values()], texts, loc="outside upper left", fontsize=11)


def _spans_decades(curves: Sequence[Curve]) -> bool:
    low, high = min(x.mean.min() for x in curves), max(x.mean.max() for x in curves)
    return bool(high > 30 * low > 0)


def _scale(axes: "Axes", x: str) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set_xlim(left=0)
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw(axes: "Axes", curve: Curve, number: int) -> "Line2D":
    lap, place = divmod(number, len(COLORS))
    color, x, mean = COLORS[place], curve.x, curve.mean
    is_whole = curve.count == len(curve.paths)
    if len(curve.paths) > 1:
        band = mean - curve.std, mean + curve.std
        axes.fill_between(x, *band, where=curve.count > 1, color=color, alpha=0.18, linewidth=0)
    if not is_whole.all():  # a mean over fewer runs must not pass for one over all
        axes.plot(x, mean, color=color, linewidth=1.2, linestyle=":")
    marker = _MARKERS[lap % len(_MARKERS)] or ("o" if is_whole.sum() == 1 else "")
    marks = {"marker": marker, "markersize": 5, "markevery": max(1, int(is_whole.sum()) // 10)}
    return axes.plot(x[is_whole], mean[is_whole], color=color, linewidth=1.8, **marks)[0]


def _legend(curve: Curve) -> str:
    runs = len(curve.paths)
    return textwrap.fill(curve.label + (f" (mean ± s.d. of {runs} runs)" if runs > 1 else ""), 90)
