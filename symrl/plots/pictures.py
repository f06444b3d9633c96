"""The look of all pictures, and their files."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from symrl.checkpoint import files
from symrl.utils import checks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The Okabe-Ito colours, which colour-blind readers can tell apart, without their faint yellow.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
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


@dataclass(frozen=True)
class Picture:
    """A picture that was written to `path`, and that a notebook shows.

    `caption` says what was drawn, and `figure` is Matplotlib's.
    """

    path: Path
    caption: str
    figure: "Figure" = field(repr=False)

    def _repr_png_(self) -> bytes:
        return _encoded(self.figure, "png", dpi=100)


def checked(path: files.PathLike) -> Path:
    """The ending names the format."""
    path = files.as_path(path)
    checks.choice("file ending", path.suffix, (".png", ".svg", ".pdf", ".jpg"))
    checks.optional_module("matplotlib", extra="plot")
    return path


def save(draw: Callable[["Figure"], None], path: files.PathLike, caption: str) -> Picture:
    path = checked(path)
    import matplotlib.figure

    with matplotlib.rc_context(_STYLE):
        draw(figure := matplotlib.figure.Figure(layout="constrained"))
    content = _encoded(figure, path.suffix[1:].lower(), dpi=150)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(path, content)
    return Picture(path, caption, figure)


def _encoded(figure: "Figure", format: str, dpi: int) -> bytes:
    import matplotlib

    with matplotlib.rc_context(_STYLE):
        figure.savefig(content := io.BytesIO(), format=format, dpi=dpi, bbox_inches="tight")
    return content.getvalue()
