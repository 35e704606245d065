"""Matplotlib's charts as inline SVG.

Only fixed labels are drawn here. Names and values from the data go into captions and tables, where
the browser finds a font for any script and a dollar sign starts no formula.
"""

import io
from collections.abc import Callable
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchrec_ext.reporting.page import Chart

REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "#8a94a3", "linestyle": "--", "linewidth": 1}

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#edf0f3",
    "legend.frameon": False,
    "lines.markersize": 4,
}


def render_chart(caption: str, x_label: str, y_label: str, draw: Callable[[Axes], object]) -> Chart:
    """Renders what ``draw`` plots on axes with the given labels."""
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(4, 2.6))
        # Fixed margins, because an automatic layout would draw everything twice.
        axes = figure.add_axes((0.18, 0.17, 0.78, 0.8), xlabel=x_label, ylabel=y_label)
        axes.locator_params(nbins=5)
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        buffer = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", metadata=metadata)
    svg = buffer.getvalue()
    return Chart(caption, svg[svg.index("<svg") :])
