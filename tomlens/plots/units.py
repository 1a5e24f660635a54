"""The figure of how many masked units lie in each layer, and the plain heatmap that it is drawn as.

A *unit* is an MLP neuron, a dimension of the residual stream or an attention head, and a *mask*
(`edits/masks.py`) is a set of units to ablate. Masks and the results of `studies/localizers`, which
select such sets, draw themselves with these functions.
"""

from collections.abc import Mapping

import numpy as np
from plotly.graph_objects import Figure, Heatmap

from tomlens.plots.theme import SEQUENTIAL, Title, finish, plain


def units_by_layer(counts: Mapping[str, np.ndarray], title: Title) -> Figure:
    """Draw a row for each mask in `counts`, which maps its name to its number of units by layer.

    The row of a mask for a shallower model ends early.
    """
    depth = max(map(len, counts.values()))
    grid = [[*map(int, row), *[None] * (depth - len(row))] for row in counts.values()]
    names = [f"{plain(name)} ({row.sum()})" for name, row in counts.items()]
    figure = named_rows(
        grid, names, "units", "layer %{x}: %{z} units", "%{z}" if depth <= 40 else ""
    )
    figure.update_xaxes(title="layer", dtick=max(1, depth // 16))
    return finish(figure, title, 900, 90 + 30 * len(names))


def named_rows(grid: list[list], names: list[str], unit: str, hover: str, text: str) -> Figure:
    """A heatmap of values from zero up, with named rows. `unit` is the colour bar's title.

    `hover` and `text` are plotly templates, for a cell's hover text and for the text drawn in it.
    """
    cells = Heatmap(z=grid, zmin=0, colorscale=SEQUENTIAL, colorbar={"title": unit}, xgap=1, ygap=1)
    figure = Figure(cells.update(hovertemplate=f"{hover}<extra></extra>", texttemplate=text))
    ticks = {"tickvals": list(range(len(names))), "ticktext": names, "automargin": True}
    figure.update_yaxes(autorange="reversed", showgrid=False, zeroline=False, **ticks)
    return figure.update_xaxes(showgrid=False, zeroline=False)
