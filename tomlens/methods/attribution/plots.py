"""One head's attention on both prompts of a pair."""

from collections.abc import Mapping, Sequence

import numpy as np
from plotly.graph_objects import Figure, Heatmap
from plotly.subplots import make_subplots

from tomlens.plots.theme import LONGEST_AXIS, SEQUENTIAL, Title, finish, spaced, token_label


def draw_patterns(
    sides: Mapping[str, tuple[Sequence[str], np.ndarray]], step: int, title: Title
) -> Figure:
    """Each side has its tokens, and its weights over query and key, for `step` tokens a cell."""
    size = (
        int(np.clip(12 * max(len(tokens) for tokens, _ in sides.values()), 340, LONGEST_AXIS)) + 110
    )
    spacing = 110 / (size * len(sides))
    figure = make_subplots(cols=len(sides), subplot_titles=list(sides), horizontal_spacing=spacing)
    for column, (tokens, weights) in enumerate(sides.values(), start=1):
        starts = range(0, len(tokens), step)
        labels = [token_label("".join(tokens[start : start + step])) for start in starts]
        # Named once for each row and column. A text for each cell would be most of the figure.
        names = [f"{start} {label}" for start, label in zip(starts, labels, strict=True)]
        cells = Heatmap(z=weights.astype(float).round(6).tolist(), x=names, y=names)
        cells.update(hovertemplate="%{y} → %{x}: %{z:.3f}<extra></extra>")
        cells.update(
            colorscale=SEQUENTIAL, zmin=0, zmax=1, showscale=column == 1, colorbar_thickness=14
        )
        figure.add_trace(cells, row=1, col=column)
        named = spaced(weights.sum(0), size - 110)
        ticks = {
            "type": "category",
            "tickvals": named,
            "ticktext": [labels[place] for place in named],
            "tickfont": {"size": 10},
            "automargin": True,
        }
        figure.update_xaxes(title="attended token", tickangle=-90, **ticks, col=column)
        figure.update_yaxes(autorange="reversed", **ticks, col=column)
    figure.update_yaxes(title="attending token", col=1).update_annotations(font={"size": 12})
    return finish(figure, title, size * len(sides) + 60, size, gap=26)
