"""A figure of where the units of masks lie."""

from collections.abc import Mapping

import numpy as np
from plotly.graph_objects import Figure, Heatmap

from tomlens.plots.theme import SEQUENTIAL, Title, finish, plain


def units_by_layer(counts: Mapping[str, np.ndarray], title: Title) -> Figure:
    """Draw how many units each mask has in each layer. A shallower model's row ends early."""
    depth = max(map(len, counts.values()))
    grid = [[*map(int, row), *[None] * (depth - len(row))] for row in counts.values()]
    names = [f"{plain(name)} ({row.sum()})" for name, row in counts.items()]
    figure = named_rows(
        grid, names, "units", "layer %{x}: %{z} units", "%{z}" if depth <= 40 else ""
    )
    figure.update_xaxes(title="layer", dtick=max(1, depth // 16))
    return finish(figure, title, 900, 90 + 30 * len(names))


def named_rows(grid: list[list], names: list[str], unit: str, hover: str, text: str) -> Figure:
    """A heatmap of values from zero up, with named rows. `hover` and `text` are templates."""
    cells = Heatmap(z=grid, zmin=0, colorscale=SEQUENTIAL, colorbar={"title": unit}, xgap=1, ygap=1)
    figure = Figure(cells.update(hovertemplate=f"{hover}<extra></extra>", texttemplate=text))
    ticks = {"tickvals": list(range(len(names))), "ticktext": names, "automargin": True}
    figure.update_yaxes(autorange="reversed", showgrid=False, zeroline=False, **ticks)
    return figure.update_xaxes(showgrid=False, zeroline=False)
