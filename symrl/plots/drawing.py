"""Draws learning curves, with a panel for each environment."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from symrl.basics import checks
from symrl.plots.curves import Curve
from symrl.storage import files

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# The Okabe-Ito colours, which colour-blind readers can tell apart, without their faint yellow.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
_MARKERS = ("", "o", "s", "^", "D", "v", "x")
_AXES = {
    "steps": "Environment steps",
    "seconds": "Seconds of training",
    "eval_return": "Evaluation return",
    "episode_return": "Training return",
}
_STYLE = {
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def save(curves: Sequence[Curve], path: files.PathLike, *, metric: str, x: str = "steps") -> None:
    """Writes the picture in the format that the ending of `path` names."""
    path = files.as_path(path)
    format = checks.choice("file ending", path.suffix, (".png", ".svg", ".pdf", ".jpg"))[1:]
    content = io.BytesIO()
    with checks.optional_module("matplotlib", extra="plot").rc_context(_STYLE):
        _figure(curves, metric, x).savefig(content, format=format, dpi=150, bbox_inches="tight")
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(path, content.getvalue())


def _figure(curves: Sequence[Curve], metric: str, x: str) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels: dict[str, list[Curve]] = {}
    for curve in curves:
        panels.setdefault(curve.env.lower(), []).append(curve)
    labels = list(dict.fromkeys(curve.label for curve in curves))
    columns = math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    height = 4 + 0.2 * max(map(len, panels.values()))  # each legend lies below its panel
    figure = Figure(figsize=(7 * columns, height * rows), layout="constrained")
    for place, panel in enumerate(panels.values(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        lines = [_draw(axes, curve, labels.index(curve.label)) for curve in panel]
        axes.set(title=panel[0].env, xlabel=_AXES[x], ylabel=_AXES.get(metric, metric))
        axes.set_xlim(left=0)
        if x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        texts = [_legend(curve) for curve in panel]
        axes.legend(lines, texts, loc="upper left", bbox_to_anchor=(0, -0.14), borderaxespad=0)
    return figure


def _draw(axes: "Axes", curve: Curve, number: int) -> "Line2D":
    lap, place = divmod(number, len(_COLORS))
    color, x, mean = _COLORS[place], curve.x, curve.mean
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
