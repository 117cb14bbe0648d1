"""Draw learning curves. Runs that differ only in their seed become one curve with a band."""

import argparse
import itertools
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lzapp.commands.parser import X_AXES, prepare_output_path
from lzapp.commands.run_groups import RunGroup, escape_unprintable, find_groups
from lzapp.commands.run_labels import format_full_labels, get_common_title, label_groups
from lzapp.errors import import_extra, require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLORS = [f"C{number}" for number in range(10)]
LINE_STYLES = ("-", "--", ":", "-.")
MARKERS = "os^Dv"
LEGEND_WIDTH = 100  # characters


class Band(NamedTuple):
    """The minimum, mean and maximum of a metric over seeds, at each `x`."""

    x: np.ndarray  # [N], like all other fields
    low: np.ndarray
    mean: np.ndarray
    high: np.ndarray
    has_all_seeds: np.ndarray  # where every seed has a value


def run_plot(options: argparse.Namespace) -> None:
    """Run `lzapp plot` with the options from `parse_plot`."""
    groups = find_groups(options.runs, options.metric)
    labels = label_groups(groups)
    figure = draw_curves(groups, [label.text for label in labels], options.metric, options.x)
    path = prepare_output_path(options.output, (".png", ".svg", ".pdf"))
    figure.savefig(path, bbox_inches="tight")  # enlarge the image to include the legend
    curves = "1 curve" if len(groups) == 1 else f"{len(groups)} curves"
    print(f"Wrote {path} with {curves}.{format_full_labels(labels)}")


def draw_curves(
    groups: Sequence[RunGroup], names: Sequence[str], metric: str, x_axis: str
) -> "Figure":
    """Return a figure with one curve and band for each group.

    Args:
        groups: The runs to draw.
        names: The legend's label for each group.
        metric: The column of metrics.csv on the y axis.
        x_axis: A key of `X_AXES`.
    """
    figure = import_extra("matplotlib.figure", "media", "lzapp plot").Figure((7.5, 4.2), 150)
    column, unit = X_AXES[x_axis]
    axes = figure.add_subplot(xlabel=unit)
    title = get_common_title(groups)
    lines = []
    entries = []
    line_styles = zip(itertools.cycle(LINE_STYLES), itertools.cycle(MARKERS))
    styles = ((color, dash, marker) for dash, marker in line_styles for color in COLORS)
    for group, name, (color, dash, marker) in zip(groups, names, styles, strict=False):
        x, low, mean, high, has_all_seeds = compute_band(group, column, metric)
        style = {"color": color, "linestyle": dash, "marker": marker, "markersize": 3}
        style["markevery"] = None if len(x) <= 20 else max(1, int(has_all_seeds.sum()) // 10)
        if not has_all_seeds.all():
            axes.plot(x, mean, **style, alpha=0.35, linewidth=1)
        lines += axes.plot(x[has_all_seeds], mean[has_all_seeds], **style)
        axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
        entries.append(_format_legend_entry(name.removeprefix(f"{title}, "), group, metric))
    axes.set_title(title, parse_math=False)
    axes.set_ylabel(escape_unprintable(metric), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.set_xlim(left=0)
    # Texts are set afterwards, as a legend may drop those that start with an underscore.
    position = {"loc": "upper left", "bbox_to_anchor": (-0.05, -0.14), "handlelength": 3}
    legend = axes.legend(lines, ["curve"] * len(lines), frameon=False, fontsize="small", **position)
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set(text=entry, parse_math=False)
    return figure


def _format_legend_entry(name: str, group: RunGroup, metric: str) -> str:
    seed_count = len(group.runs)
    unfinished_count = sum(not run.is_finished(metric) for run in group.runs)
    if seed_count > 1 and unfinished_count:
        name += f" ({seed_count} seeds, {unfinished_count} unfinished)"
    elif seed_count > 1:
        name += f" ({seed_count} seeds)"
    elif unfinished_count:
        name += " (unfinished)"
    return textwrap.fill(name, LEGEND_WIDTH, break_on_hyphens=False)


def compute_band(group: RunGroup, column: str, metric: str) -> Band:
    """Interpolate each run's `metric` at all runs' values of `column`, and reduce over seeds.

    A finished run keeps its final score while slower ones continue. No other run is extrapolated.

    Raises:
        LzappError: If a run has no row with both `column` and `metric`.
    """
    curves = []
    for run in group.runs:
        points = [
            (row[column], row[metric]) for row in run.get_rows_with_metric(metric) if column in row
        ]
        require(points, f"{run.directory} has no {column} beside its {metric}.")
        curves.append(np.array(points).T)
    x = np.unique(np.concatenate([run_x for run_x, _ in curves]))
    values = np.array([np.interp(x, *curve) for curve in curves])  # [seeds, N]
    values[np.isinf(values)] = np.nan  # drawn as a gap
    is_present = np.array(
        [
            (x >= run_x[0]) & ((x <= run_x[-1]) | run.is_finished(metric))
            for run, (run_x, _) in zip(group.runs, curves, strict=True)
        ]
    )
    low = values.min(0, where=is_present, initial=np.inf)
    high = values.max(0, where=is_present, initial=-np.inf)
    return Band(x, low, values.mean(0, where=is_present), high, np.asarray(is_present.all(0)))
