"""Drawing the report's figures: one small panel each, so that a page can reflow them."""

import io
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from raydialog.analysis.formats import metric_name
from raydialog.analysis.sweeps import ALPHA, Setting, show
from raydialog.analysis.tables import with_arrow
from raydialog.terminal import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart. Black is for a control.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#999999")
WIDTH, HEIGHT, LEGEND_ROW = 4.0, 2.7, 0.18  # inches
DOTS_AN_INCH = 300
_LINE_WIDTH, _MAX_LINE_WIDTH = 1.4, 8.0  # points
_OVERLAP_DISTANCE = 0.01  # as a fraction of each axis
_EXTRA_DIGITS = re.compile(rb"(?<=\.\d\d)\d+")

_STYLE: Any = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eaeaea",
    "axes.axisbelow": True,
    "xtick.bottom": False,
    "ytick.left": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "raydialog",  # the same results give the same bytes
    "text.parse_math": False,  # a "$" in a setting is a dollar
    "text.usetex": False,
}


@dataclass(frozen=True)
class Line:
    """What one colour stands for."""

    label: str
    colour: str
    settings: Sequence[Setting]


@dataclass(frozen=True)
class Picture:
    """A figure, with its legend below the first HEIGHT inches."""

    description: str
    svg: bytes
    png: bytes


Curves = Sequence[tuple[Line, pd.DataFrame]]
"""For each line, its metrics' "mean", "min" and "max" over seeds, with a row for each time."""


def lines_of(settings: Sequence[Setting]) -> list[Line]:
    colours = iter(COLOURS)
    control = next((setting for setting in settings if setting.is_control), None)
    return [
        Line(
            _label(setting) if len(settings) > 1 else "",
            "#111111" if setting is control else next(colours),
            [setting],
        )
        for setting in settings
    ]


def _label(setting: Setting) -> str:
    has_failed = all(trial.record.status == "failed" for trial in setting.trials)
    return setting.label + " (failed)" * has_failed


def over_time(
    curves: Curves, metric: str, title: str, pretraining_ends: Mapping[str, float]
) -> Picture:
    """Draw the mean of `metric` over seeds, in a band from the lowest to the highest.

    `pretraining_ends` has the time at which a line's pre-training ends, by its colour.
    """
    values = [curve[metric].dropna() for _, curve in curves]
    widths = _compute_line_widths([np.column_stack([v.index, v["mean"]]) for v in values])
    lines = [line for line, _ in curves]
    with _axes(curves[0][1].index.name, title, lines) as axes:
        for line, rows, width in zip(lines, values, widths, strict=True):
            if (rows["min"] < rows["max"]).any():
                band = rows.index, rows["min"], rows["max"]
                axes.fill_between(*band, color=line.colour, alpha=0.13, lw=0)
            marker = "o" * (len(rows) < 8)
            axes.plot(rows["mean"], color=line.colour, lw=width, marker=marker, ms=1.6 + width)
        colours = [line.colour for line in lines if line.colour in pretraining_ends]
        _mark_pretraining(axes, {colour: pretraining_ends[colour] for colour in colours})
        _leave_out_collapses(axes, "y", curves, metric)
        is_whole = curves[0][1].index.name == "step"
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=is_whole))
        return _picture(axes)


def one_against_another(curves: Curves, x: str, y: str) -> Picture:
    """The path that training takes, with a large dot where the setting is judged."""
    paths = [curve[[(x, "mean"), (y, "mean")]].dropna().to_numpy() for _, curve in curves]
    lines = [line for line, _ in curves]
    with _axes(metric_name(x), with_arrow(y), lines) as axes:
        for line, path, width in zip(lines, paths, _compute_line_widths(paths), strict=True):
            axes.plot(*path.T, color=line.colour, lw=width, marker=".", ms=2.6 + width)
            judged = [line.settings[0].estimate(name).mean for name in (x, y)]
            axes.plot(*judged, "o", color=line.colour, ms=5 + 2 * width, mec="white", zorder=3)
        _leave_out_collapses(axes, "x", curves, x)
        return _picture(axes)


def _compute_line_widths(paths: Sequence[NDArray[np.float64]]) -> list[float]:
    """Return a width for each path of (x, y) points, in drawing order, so that all are visible.

    A path is wider than each later path that covers at least half of its points.
    """
    points = np.concatenate(paths)
    if not len(points):
        return [_LINE_WIDTH] * len(paths)
    extent = np.ptp(points, axis=0)
    scaled = [(path - points[0]) / np.where(extent > 0, extent, 1) for path in paths]
    depths = [0] * len(paths)
    for lower, upper in reversed(list(itertools.combinations(range(len(paths)), 2))):
        distances, _ = KDTree(scaled[upper]).query(scaled[lower])
        if 2 * np.sum(distances < _OVERLAP_DISTANCE) >= max(len(distances), 1):
            depths[lower] = max(depths[lower], depths[upper] + 1)
    increment = min(2.0, (_MAX_LINE_WIDTH - _LINE_WIDTH) / max(*depths, 1))
    return [_LINE_WIDTH + increment * depth for depth in depths]


def _mark_pretraining(axes: Axes, end_times: Mapping[str, float]) -> None:
    """Draw a dashed line at each of `end_times`: grey if they are equal, else in their colours."""
    if not end_times:
        return
    times = set(end_times.values())
    for colour, time in (end_times if len(times) > 1 else {"#888888": min(times)}).items():
        axes.axvline(time, color=colour, lw=0.8, ls="--")
    left, right = axes.get_xlim()
    axes.text(
        min(times),
        1.005,
        "end of pre-training",
        transform=axes.get_xaxis_transform(),
        ha="left" if min(times) < (left + right) / 2 else "right",
        va="bottom",
        fontsize=7,
        color="#666666",
    )


def against_alpha(lines: Sequence[Line], metric: str) -> Picture:
    """A metric where trials are judged: the mean, its interval and, for one line, the seeds."""
    alphas = sorted({setting.full[ALPHA] for line in lines for setting in line.settings})
    ticks = range(0, len(alphas), len(alphas) // 8 + 1)
    with _axes("α", with_arrow(metric), lines) as axes:
        for index, line in enumerate(lines):
            shift = 0.3 * ((index + 0.5) / len(lines) - 0.5)
            settings = sorted(line.settings, key=lambda setting: setting.full[ALPHA])
            places = [alphas.index(setting.full[ALPHA]) + shift for setting in settings]
            scores = [setting.estimate(metric) for setting in settings]
            means, margins = [s.mean for s in scores], [s.margin for s in scores]
            axes.errorbar(places, means, margins, color=line.colour, marker="o", ms=4, lw=1.2)
            if len(lines) == 1:
                xs = np.repeat(places, [len(setting.trials) for setting in settings]) + 0.12
                ys = [trial.score(metric) for setting in settings for trial in setting.trials]
                axes.plot(xs, ys, ".", color="#888888", ms=3)
        axes.set_xticks(ticks, [show(float(f"{alphas[tick]:.3g}")) for tick in ticks])
        axes.set_xlim(-0.5, len(alphas) - 0.5)
        return _picture(axes)


def _leave_out_collapses(axes: Axes, axis: str, curves: Curves, metric: str) -> None:
    """Let a collapsed model's NLL leave the frame, as it would flatten all the other lines."""
    if metric != "nll" or not any((curve["collapsed", "max"] > 0).any() for _, curve in curves):
        return
    healthy = pd.concat(curve[metric][curve["collapsed", "max"] == 0] for _, curve in curves)
    low, high = healthy["min"].min(), healthy["max"].max()
    if high > low:
        axes.set(**{f"{axis}lim": (low - 0.05 * (high - low), high + 0.3 * (high - low))})


@contextmanager
def _axes(x: str, title: str, lines: Sequence[Line]) -> Iterator[Axes]:
    # Margins and labels have fixed places, as measuring the text for them takes most of the time.
    labels = [_shortened(printable(line.label)) for line in lines if line.label]
    columns = max(1, 58 // (max(map(len, labels), default=0) + 6))
    legend = LEGEND_ROW * -(-len(labels) // columns) + 0.1 * bool(labels)
    height = HEIGHT + legend
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG uses the reader's fonts
        figure = Figure((WIDTH, height), dpi=DOTS_AN_INCH)
        axes = figure.add_axes((0.16, (legend + 0.45) / height, 0.79, (HEIGHT - 0.8) / height))
        axes.set_xlabel(x)
        axes.xaxis.set_label_coords(0.5, -0.14)
        axes.yaxis.set_label_coords(0, 0.5)
        title = _shortened(printable(title), 36)
        axes.set_title(title, loc="left", y=1.06, fontsize=10, fontweight="bold")
        axes.locator_params(nbins=5)
        if labels:
            keys = [Line2D([], [], color=line.colour) for line in lines if line.label]
            figure.legend(
                keys, labels, loc="lower center", ncols=columns, frameon=False, fontsize=7.5
            )
        yield axes


def _shortened(label: str, most: int = 56) -> str:
    return label if len(label) <= most else f"{label[: most // 2 - 2]}…{label[-most // 2 - 1 :]}"


def _picture(axes: Axes) -> Picture:
    figure = axes.get_figure(root=True)
    assert figure is not None
    if not 1e-2 < np.abs(axes.get_ylim()).max() < 1e5:  # The margin has room for six digits.
        axes.yaxis.set_major_formatter("{x:.3g}")
    title = re.sub(" [↑↓]$", "", axes.get_title("left"))
    return Picture(f"{title} against {axes.get_xlabel()}", _svg(figure), _png(figure))


def _svg(figure: Figure) -> bytes:
    """With paths to a hundredth of a point: matplotlib's millionths are a third of the file."""
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return re.sub(rb' d="M[^"]*"', lambda d: _EXTRA_DIGITS.sub(b"", d[0]), file.getvalue())


def _png(figure: Figure) -> bytes:
    """With a palette of 256 colours, which is a third of the size."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image = image.quantize(method=Image.Quantize.FASTOCTREE)
    # The background is averaged with the edges of lines, and would show as grey on white paper.
    image.putpalette([255 if value > 250 else value for value in image.getpalette() or ()])
    image.save(file := io.BytesIO(), "png", dpi=(DOTS_AN_INCH, DOTS_AN_INCH))
    return file.getvalue()
