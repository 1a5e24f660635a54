"""The figures of `Probes.plot`. This module picks their numbers, and `drawing` draws them.

A probe reads a *statement*, a story and then a claim, and predicts a label, its *target*. The two
*views* are the targets "oracle" (the claim is true) and "protagonist" (the character holds it to be
true). "Best on select" means most accurate on the statements set aside for ranking, and not on the
test statements. The *controls* are probes fitted on shuffled labels, and *word-count baselines*,
which see only the text's words. A *cell* is a probe's index in the grid.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from plotly.graph_objects import Figure

from tomlens.edits.steering import unit_length
from tomlens.errors import TomlensError, check_choice
from tomlens.methods.probes.cells import Index
from tomlens.methods.probes.drawing import add_level, plane_scatter, views_scatter
from tomlens.methods.probes.fitted import FittedProbes
from tomlens.plots.bars import interval_bars
from tomlens.plots.heatmaps import column_labels, heatmaps
from tomlens.plots.lines import layer_lines
from tomlens.plots.panels import line_panels
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes

_TWO_VIEWS = ("oracle", "protagonist")
# The name of each value of 2 * oracle + protagonist.
_JOINT_CLASSES = ("false, not held", "false, but held", "true, not held", "true and held")


def draw(probes: FittedProbes, kind: str, head: Any) -> Figure:
    """The figure of one kind, with the arguments of `Probes.plot`."""
    check_choice(
        "kind of plot", kind, ("accuracy", "controls", "views", "plane", "heads", "positions")
    )
    if head is not None and kind != "plane":
        raise TomlensError("head belongs to plot('plane').")
    if not probes.tested.any():
        raise TomlensError(f"{probes.verdict} Apply the probes to statements of new scenarios.")
    if kind == "plane":
        cells = probes.ranking(1) if head is None else probes.cell_indices([head])
        return _plane_figure(probes, cells[0])
    if kind == "controls":
        return controls({v.target: v for v in _tested_views(probes, probes.record["classes"])})
    if kind == "positions":
        return along_positions({"": probes})
    if probes.has_positions and (kind == "accuracy" or (kind == "heads" and not probes.has_heads)):
        return _layers_by_position(probes)
    return _views_figure(probes) if kind == "views" else _accuracy_figure(probes)


def controls(results: Mapping[str, FittedProbes]) -> Figure:
    """Bars for the best probe of each result, its best word-count baseline and its shuffles."""

    def shuffled(probes: FittedProbes) -> tuple[float, float, float]:
        """The mean, lowest and highest accuracy of the runs with shuffled labels."""
        accuracy = probes.shuffled["accuracy"]
        return accuracy.mean(), accuracy.min(), accuracy.max()

    rows: dict[str, list[tuple[float, float, float]]] = {
        "best on select": [probes.best for probes in results.values()],
        "best word counts": [p.baselines[p.best_baseline] for p in results.values()],
        "shuffled labels (range)": [shuffled(probes) for probes in results.values()],
    }
    series = {n: pd.DataFrame(found, columns=["value", "low", "high"]) for n, found in rows.items()}
    names = [f"{name}\n({p.best_name})" for name, p in results.items()]
    targets = " and ".join(dict.fromkeys(probes.target for probes in results.values()))
    which = f"{targets} probe" if " and " not in targets else "probes"
    title = Title(f"The best {which} beside the controls", shared_notes(results))
    return interval_bars(names, series, title, "", "test accuracy").update_yaxes(range=[0, 1.02])


def along_positions(results: Mapping[str, FittedProbes]) -> Figure:
    """For each result, a panel that follows its best probe and its controls along the text."""
    panels = {}
    for name, probes in results.items():
        table = probes.by_position
        panels[name, name] = {
            "best on select": table[["accuracy", "low", "high"]].rename(
                columns={"accuracy": "value"}
            ),
            "word counts so far": pd.DataFrame({"value": table["word_counts"]}),
            "chance": pd.DataFrame({"value": probes.chance}, table.index),
        }
    first = next(iter(results.values()))
    lines = [*first.headline(), *first.notes] if len(results) == 1 else shared_notes(results)
    title = Title(f"The best {first.target} probe at each position", lines)
    figure = line_panels(
        panels, title, _axis_title(first), "test accuracy", banded=1, limits=(0, 1)
    )
    labels = column_labels(first.data, "position")
    shown = range(0, len(labels), math.ceil(len(labels) * len(results) / 50))
    ticks = {"tickvals": list(shown), "ticktext": [labels[index] for index in shown]}
    return figure.update_xaxes(**ticks, tickangle=-50, automargin=True)


def _axis_title(probes: FittedProbes) -> str:
    return "token (of the longest text)" if "token" in probes.data.coords else "position"


def _layers_by_position(probes: FittedProbes) -> Figure:
    """A heatmap by layer and position. Of a layer's heads, it shows the one best on select."""
    right, _ = probes.best_among("head")
    found = [probes.estimate(right[:, *cell]) for cell in np.ndindex(right.shape[1:])]
    arrays = np.transpose(found).reshape(3, *right.shape[1:])
    marked = np.zeros(right.shape[1:], bool)
    for position in np.flatnonzero(probes.by_position["decodable"]):
        marked[probes.best_at[position][0], position] = True
    named = zip(("value", "low", "high", "significant"), (*arrays, marked), strict=True)
    coords = {
        n: probes.data[n].variable
        for n in ("layer", "position", "token")
        if n in probes.data.coords
    }
    panel = xr.Dataset({name: (("layer", "position"), one) for name, one in named}, coords)
    which = "each layer's best head on select" if probes.has_heads else "each probe"
    title = Title(f"Test accuracy of {which}", [*probes.headline(), *probes.notes])
    dots = "White is chance. A dot marks the best layer of each position that is decodable."
    figure = heatmaps({"": panel}, title, "test accuracy", centre=probes.chance, dots=dots)
    return figure.update_xaxes(title=_axis_title(probes))


def _accuracy_figure(probes: FittedProbes) -> Figure:
    """A heatmap of the test accuracy by layer and head, or a line if there are no heads."""
    low, high = (probes.interval.sel(bound=bound, drop=True) for bound in ("low", "high"))
    panel = xr.Dataset({"value": probes.accuracy, "low": low, "high": high})
    panel.attrs["at"] = probes.record["arguments"]["at"]
    title = Title("Test accuracy of each probe", [*probes.headline(), *probes.notes])
    if probes.has_heads:
        marked = np.zeros(probes.shape, bool)
        marked[tuple(np.transpose(probes.ranking(None, 5, repeats=True)))] = True
        panel["significant"] = probes.axes, marked
        dots = "White is chance. Dots are the best on select."
        return heatmaps({"": panel}, title, "test accuracy", centre=probes.chance, dots=dots)
    figure = layer_lines(panel, title, "test accuracy").update_yaxes(range=[0, 1.02])
    add_level(figure, probes.chance, "chance")
    return add_level(figure, probes.baselines[probes.best_baseline].value, "word counts", "top")


def _tested_views(probes: FittedProbes, names: Iterable[str]) -> list[FittedProbes]:
    """The probes of those named targets that were fitted and have test statements."""
    views = [probes.view(name) for name in names if name in probes.record["classes"]]
    return [view for view in views if view.tested.any()]


def _views_figure(probes: FittedProbes) -> Figure:
    """A point for each head: its accuracy on what is true against that on what is believed."""
    views = _tested_views(probes, _TWO_VIEWS)
    if len(views) < 2:
        raise TomlensError("This plot needs statements labelled 'oracle' and 'protagonist'.")
    cells, best = list(np.ndindex(probes.shape)), [view.ranking(1)[0] for view in views]
    table = pd.DataFrame({view.target: view.accuracy.values.ravel() for view in views})
    table["name"] = list(map(probes.cell_name, cells))
    table["layer"] = probes.data["layer"].values[[cell[0] for cell in cells]]
    table["best"] = [cell in best for cell in cells]
    words = [view.baselines[view.best_baseline].value for view in views]
    lines = [f"{view.target}. {view.verdict}" for view in views]
    title = Title("What is true against what is believed", [str(probes.record["model"]), *lines])
    return views_scatter(table.dropna(), [view.chance for view in views], words, title)


def _plane_figure(probes: FittedProbes, cell: Index) -> Figure:
    """The test statements in one head's activations, along the oracle and protagonist probes."""
    shown = probes.in_test_split
    values = probes.data["activations"].values[shown, *cell].astype(float)
    views = [view for view in _tested_views(probes, _TWO_VIEWS) if len(view.classes) == 2]
    names = [f"{probes.target} = {probes.classes[number]}" for number in probes.labels[shown]]
    if len(views) == 2:
        joint = 2 * views[0].labels + views[1].labels
        names = [_JOINT_CLASSES[number] for number in joint[shown]]
    if len(views) == 2 and probes.target in _TWO_VIEWS:
        axes = {f"{v.target} probe's score": np.diff(v.scores(values, cell))[:, 0] for v in views}
    else:
        views, axes = [probes], _own_axes(probes, values, cell)
    texts = [str(s.text) for s, tested in zip(probes.statements, shown, strict=True) if tested]
    found = [f"{v.target} {v.estimate(v.right_at(cell))}" for v in views]
    lines = [f"{probes.record['model']}; test accuracy: {', '.join(found)}", *probes.notes]
    title = Title(f"Test statements in the probe plane of {probes.cell_name(cell)}", lines)
    return plane_scatter(axes, names, texts, title)


def _own_axes(probes: FittedProbes, values: np.ndarray, cell: Index) -> dict[str, np.ndarray]:
    """Two axes for the plane of a single probe: each one's title, and the points along it."""
    scores = probes.scores(values, cell)
    if len(probes.classes) > 2:
        components = enumerate(_principal_components(scores).T, start=1)
        return {f"component {n} of the class scores": one for n, one in components}
    direction = unit_length(probes.target_data["weights"].values[cell][1])
    rest = _principal_components(values - np.outer(values @ direction, direction))
    return {"probe's score": np.diff(scores)[:, 0], "largest other direction": rest[:, 0]}


def _principal_components(points: np.ndarray) -> np.ndarray:
    """The points along their first two principal components. Zero rows ensure there are two."""
    centred = points - points.mean(0)
    axes = np.linalg.svd(np.pad(centred, ((0, 2), (0, 0))), full_matrices=False).Vh
    return centred @ axes[:2].T
