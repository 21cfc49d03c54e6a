"""One look for every chart."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE = "#2563eb"
GREY = "#94a3b8"


def new_chart(title: str, x_label: str, y_label: str = "", height_in: float = 3.2) -> Axes:
    axes = Figure(figsize=(6.4, height_in), dpi=110, layout="constrained").subplots()
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def as_png(axes: Axes) -> bytes:
    figure = axes.figure
    buffer = io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()
