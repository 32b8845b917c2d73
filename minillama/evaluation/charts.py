"""Line charts as SVG, with no script and no link."""

import io
import re
import warnings
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from minillama.console import escape_control_characters

_MAX_POINTS, _MAX_MARKERS = 400, 40  # per curve
_MAX_CHART_POINTS = 6000
_MAX_LINEAR_RATIO = 20  # of the largest loss to the smallest; a diverged run exceeds it
# The Okabe-Ito palette, which colour-blind readers can distinguish.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_CHART_STYLE = {
    "svg.fonttype": "none",  # <text> elements: the browser supplies the font and the colour
    "svg.hashsalt": "minillama",  # deterministic element ids
    "font.sans-serif": ["DejaVu Sans"],
    "text.parse_math": False,  # a run name may contain $
    "path.simplify": False,
}


class LineStyle(NamedTuple):
    colour: str
    is_dashed: bool = False


LINE_STYLES = [LineStyle(colour, is_dashed) for is_dashed in (False, True) for colour in _COLOURS]
BACKGROUND_STYLE = LineStyle("#88888855")  # for the curves beyond LINE_STYLES


class Curve(NamedTuple):
    points: np.ndarray  # (n, 2)
    style: LineStyle
    label: str = ""  # for the legend


def get_line_style(index: int) -> LineStyle:
    return LINE_STYLES[index] if index < len(LINE_STYLES) else BACKGROUND_STYLE


def render_chart(curves: Sequence[Curve], title: str | None = None, is_loss: bool = False) -> str:
    """Return a line chart as an SVG file: with a `title`, opaque and with a legend."""
    with matplotlib.style.context(["default", _CHART_STYLE]), warnings.catch_warnings():
        # matplotlib's font only measures the text, so a script that it lacks is still displayed.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(6.4, 3.4) if title else (4.8, 2.9), layout="constrained")
        axes = figure.subplots(subplot_kw={"frame_on": False, "axisbelow": True})
        max_points = min(_MAX_POINTS, max(50, _MAX_CHART_POINTS // len(curves)))
        for points, style, _ in curves:
            x, y = _downsample_points(points, max_points).T
            zorder = 2 if style == BACKGROUND_STYLE else 3
            options: dict[str, Any] = {"color": style.colour, "clip_on": False, "zorder": zorder}
            axes.plot(x, y, linestyle="--" if style.is_dashed else "-", **options)
            if len(points) <= (1 if len(curves) > len(LINE_STYLES) else _MAX_MARKERS):
                # Zero-length lines, as a marker would need an href.
                axes.vlines(x, y, y, lw=4, capstyle="round", **options)
        _configure_axes(axes, is_loss)
        if title:
            axes.set_title(title, loc="left", weight="bold")
            # Explicit labels: matplotlib omits a line whose own label starts with an underscore.
            indices = [index for index, curve in enumerate(curves) if curve.label]
            labels = [escape_control_characters(curves[index].label) for index in indices]
            lines = [axes.lines[index] for index in indices]
            axes.legend(lines, labels, loc="upper right", frameon=False).set_in_layout(False)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])  # None omits each
        figure.savefig(svg := io.StringIO(), format="svg", metadata=metadata, transparent=not title)
    return svg.getvalue()


def _configure_axes(axes: Axes, is_loss: bool) -> None:
    axes.set_xlim(0, max(1, axes.get_xlim()[1]))
    axes.locator_params(nbins=6)
    axes.locator_params("x", integer=True)
    low, high = axes.dataLim.intervaly
    if is_loss and 0 < _MAX_LINEAR_RATIO * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(
        EngFormatter(sep="") if axes.get_xlim()[1] > 1e5 else "{x:,.7g}"  # 250k, 1.5M
    )
    axes.yaxis.set_major_formatter("{x:,.7g}")
    axes.tick_params(length=0, pad=6)
    axes.grid(axis="y", color="#8884")


def _downsample_points(points: np.ndarray, max_points: int) -> np.ndarray:
    """Average adjacent points down to at most (max_points, 2), to bound the file size."""
    if len(points) <= max_points:
        return points
    bounds = np.arange(max_points + 1) * len(points) // max_points
    return np.add.reduceat(points, bounds[:-1]) / np.diff(bounds)[:, None]


def convert_to_inline_svg(svg: str, label: str) -> str:
    """Remove the XML prolog, the fixed size, and the ids, which would repeat between charts."""
    root = rf'<svg \1 role="img" aria-label="{escape(label)}">'
    return re.sub(r' id="[^"]*"', "", re.sub(r'(?s)\A.*?(viewBox="[^"]*").*?>', root, svg))
