"""The report's plots, each as an SVG in a data address, where no text can act as markup."""

import base64
import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from smart_solver.evaluation.metrics import chosen_probability
from smart_solver.report.cards import Entry

BLUE = "#2458a6"
ORANGE = "#c2570c"
GREY = "#667085"
MOST_POINTS = 200
STYLE = matplotlib.RcParams(
    {
        "figure.figsize": (4.2, 3),  # Inches. Its text stays legible when it is scaled to a phone's width.
        "figure.constrained_layout.use": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": GREY,
        "font.size": 9,
        "svg.hashsalt": "",
    }
)


@matplotlib.rc_context(STYLE)
def calibration(entries: Sequence[Entry]) -> dict[str, object]:
    """The `plot` of accuracy against the chosen option's probability; empty if the answers have no probabilities.

    `error` is the expected calibration error over ten bins, from 0 to 100.
    """
    outcomes = [(chosen_probability(entry.pairs[0][1]), "right" in entry.values["result"]) for entry in entries]
    known = [each for each in outcomes if each[0] is not None]
    if not known:
        return {}
    claimed, right = np.array(known, float).T
    bins = np.clip(claimed * 10, 0, 9).astype(int)
    members = [bins == number for number in np.unique(bins)]
    confidence, accuracy, size = np.array([(claimed[own].mean(), right[own].mean(), own.mean()) for own in members]).T
    figure = Figure()
    axes = figure.add_subplot(xlabel="Probability of the chosen option (%)", ylabel="Right (%)")
    axes.plot((0, 100), (0, 100), color=GREY, linestyle="--", linewidth=1)
    axes.scatter(100 * confidence, 100 * accuracy, s=10 + 400 * size, color=BLUE, alpha=0.85, clip_on=False)
    return {"plot": _address(figure), "error": 100 * size @ abs(confidence - accuracy)}


@matplotlib.rc_context(STYLE)
def training(logged: Mapping[str, Mapping[int, float]]) -> str:
    """One model's losses and validation accuracy, by step."""
    points = {name: np.array(sorted(values.items())) for name, values in logged.items() if values}
    figure = Figure()
    axes = figure.add_subplot(xlabel="Step", ylabel="Loss")
    if "loss" in points:
        parts = np.array_split(points["loss"], min(MOST_POINTS, len(points["loss"])))
        axes.plot(*np.array([part.mean(0) for part in parts]).T, color=BLUE, linewidth=1, label="loss")
    if "val_loss" in points:
        axes.plot(*points["val_loss"].T, "o-", color=ORANGE, markersize=4, label="val. loss")
    if "val_accuracy" in points:
        twin = axes.twinx()
        twin.plot(*points["val_accuracy"].T, "s:", color=GREY, markersize=4, label="val. accuracy")
        twin.set(ylim=(0, 105), ylabel="Accuracy")
        twin.spines.right.set_visible(True)
    if points:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _address(figure)


def _address(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
