"""`save_figure`: export a figure at the width of a paper's column, with its title as a caption.

The figures of `.plot()` are laid out for a screen. Scaling one down would make its text too small,
so `fit_to_column` lays a copy out again at the final size, and drops the tick labels that no longer
fit. A *panel* is one subplot. `across` and `down` are the width and height of the area inside the
margins, in pixels.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from plotly.colors import sample_colorscale
from plotly.graph_objects import Figure

from tomlens import disk
from tomlens.disk import FilePath
from tomlens.errors import TomlensError, check_number, counted
from tomlens.plots.theme import TO_SCALE, dot_size, spaced, title_lines, unmarked, wrapped

# The theme's 12-pixel text then prints at 7 points.
_PIXELS_PER_INCH = 125
_DOTS_PER_INCH = {"pdf": 96, "svg": 96, "png": 300}
# In pixels: the width of a character, the height of a line, and the space between two panels.
_CHARACTER, _LINE, _GAP = 6.6, 15, 46


def save_figure(
    figure: Figure,
    path: FilePath,
    *,
    width: float = 3.3,
    height: float | None = None,
    colour_range: tuple[float, float] | None = None,
    caption: bool = True,
    overwrite: bool = False,
) -> str:
    """Write a figure as a PDF, SVG or PNG for a paper. This needs Chrome or Chromium.

    Args:
        figure: A figure from any `.plot()`. It is not changed.
        path: Where to write. Its ending chooses the format: ".pdf", ".svg" or ".png".
        width: The width in inches. 3.3 is one column of two.
        height: The height of the plot alone, in inches. By default it follows the figure's own.
        colour_range: A fixed `(low, high)` for heatmaps. The caption counts the cells beyond it.
        caption: Whether to draw the caption under the figure, or leave it to your manuscript.
        overwrite: Replace a file that tomlens did not write, or that has been changed since.

    Returns:
        The caption, as plain text.

    Examples:
        >>> figure = tomlens.patch(model, pairs, "head").plot()
        >>> caption = tomlens.save_figure(figure, "heads.pdf", width=3.3)  # doctest: +SKIP
    """
    if not isinstance(figure, Figure):
        raise TomlensError(f"Expected a figure, not a {type(figure).__name__}. Call its .plot().")
    if (kind := Path(path).suffix.lower()[1:]) not in _DOTS_PER_INCH:
        raise TomlensError(f"Cannot save {str(path)!r}. End its name in .pdf, .svg or .png.")
    for name, inches in {"width": width, "height": width if height is None else height}.items():
        check_number(name, inches)
        if not 1.5 <= inches <= 50:
            raise TomlensError(f"{name} is in inches. Give 1.5 to 50, not {inches!r}.")
    disk.check_writable(path, "figure", overwrite=overwrite)
    shrink = width * _PIXELS_PER_INCH / figure.layout.width if figure.layout.meta == TO_SCALE else 1
    fitted, text = fit_to_column(
        figure, width / shrink, height and height / shrink, colour_range, caption
    )
    size = {"width": fitted.layout.width, "height": fitted.layout.height}
    try:
        image = fitted.to_image(
            kind, scale=shrink * _DOTS_PER_INCH[kind] / _PIXELS_PER_INCH, **size
        )
    except RuntimeError as error:
        if "Chrome" not in str(error):
            raise
        raise TomlensError(
            "Saving a figure needs Chrome or Chromium. Install one, or run plotly_get_chrome."
        ) from None
    disk.write(path, image, "figure", overwrite=overwrite)
    return text


def fit_to_column(
    original: Figure, inches: float, height: float | None, colour_range: Any, caption: bool
) -> tuple[Figure, str]:
    """Lay a copy of a figure out again for a width in inches. Return it and its caption."""
    figure, width = Figure(original), round(inches * _PIXELS_PER_INCH)
    layout, lines = figure.layout, title_lines(figure)
    if colour_range is not None:
        lines += _fix_colours(figure, colour_range)
    has_bar = any(
        t.type == "heatmap" or (t.type == "scatter" and t.marker.colorbar.thickness)
        for t in figure.data
    )
    left = 34 + max((_label_length(axis) for axis in figure.select_yaxes()), default=0)
    left, right = min(left, width // 2), 70 if has_bar else 12
    before = (layout.height or 450) - (layout.margin.t or 100) - (layout.margin.b or 80)
    across = width - left - right
    # Rows of labels keep their height. Anything else shrinks a little with the width.
    is_listed = not has_bar and any(a.ticktext or a.visible is False for a in figure.select_yaxes())
    shrink = 1 if is_listed else np.clip(width / (layout.width or 700), 0.6, 1)
    down = round(height * _PIXELS_PER_INCH if height else before * shrink)

    _respace(figure, "x", _GAP, across)
    lines += [] if layout.meta == TO_SCALE else _thin_labels(figure, across, down)
    below = 34 + max((_label_depth(axis) for axis in figure.select_xaxes()), default=0)
    _respace(figure, "y", below + 40, down)
    text = " ".join(line if line[-1] in ".?!" else f"{line}." for line in lines)
    drawn = wrapped(text, width * 1.25) if caption else ""
    depth = _LINE * (drawn.count("<br>") + 1) + 16 if drawn else 0

    headings = [note.text for note in layout.annotations if note.yref == "paper"]
    top = 10 + _LINE * max((heading.count("<br>") + 1 for heading in headings), default=0)
    top += _LINE if layout.xaxis.side == "top" else 0
    names = [unmarked(t.name) for t in figure.data if t.name and t.showlegend is not False]
    if len(names) > 1 or layout.showlegend:
        legend = {"orientation": "h", "x": 0, "y": 1 + (top - 8) / down, "yanchor": "bottom"}
        layout.legend.update(**legend, xanchor="left")
        each = 48 + _CHARACTER * max(map(len, names), default=0)
        top += 20 * math.ceil(len(names) / max(1, across // each))
    total = top + down + below + depth
    layout.title = {"text": drawn, "font": {"size": 11}, "x": 4 / width, "yanchor": "top"}
    layout.title.y = max(0, depth - 22) / total
    margin = {"l": left, "r": right, "t": top, "b": below + depth}
    return figure.update_layout(width=width, height=total, margin=margin), text


def _fix_colours(figure: Figure, limits: Any) -> list[str]:
    """Set the colour range of all heatmaps. Return a caption line if it clips any cell."""
    if not isinstance(limits, tuple | list) or len(limits) != 2:
        raise TomlensError(f"colour_range must be (low, high), not {limits!r}.")
    for limit in limits:
        check_number("Each end of colour_range", limit)
    (low, high), outside = limits, 0
    figure.update_coloraxes(cmin=low, cmax=high)  # for a figure of plotly.express
    if not (panels := list(figure.select_traces({"type": "heatmap"}))) or low >= high:
        raise TomlensError("colour_range belongs to a heatmap, and runs from low to high.")
    for panel in panels:
        if (centre := panel.zmid) is not None:
            # White stays at no effect, however lopsided the range.
            stops = np.union1d(np.linspace(low, high, 33), [np.clip(centre, low, high)])
            shades = 0.5 + (stops - centre) / (2 * max(high - centre, centre - low))
            colours = sample_colorscale(list(map(list, panel.colorscale)), shades.clip(0, 1))
            panel.colorscale = list(zip((stops - low) / (high - low), colours, strict=True))
        panel.update(zmin=low, zmax=high)
        values = np.array(panel.z, float)
        outside += int(((values < low) | (values > high)).sum())
    note = f"The colours, from {low:g} to {high:g}, clip {counted(outside, 'cell')}."
    return [note] if outside else []


def _respace(figure: Figure, letter: str, gap: float, pixels: int) -> None:
    """Along "x" or "y", put `gap` pixels between panels, which keep their proportions."""
    axes = list(getattr(figure, f"select_{letter}axes")())
    old = np.array(sorted({axis.domain for axis in axes if axis.domain}), float).ravel()
    if len(old) < 4 or (np.diff(old) < 0).any():
        return
    steps = np.diff(old)
    steps[1::2] = min(gap / pixels, 1 / len(steps))
    steps[::2] *= (1 - steps[1::2].sum()) / steps[::2].sum()
    new = np.cumsum([0, *steps]).clip(0, 1)
    for axis in axes:
        axis.domain = np.interp(axis.domain, old, new).tolist()
        if letter == "x" and axis.domain[0] > 0:
            figure.layout[f"yaxis{axis.anchor[1:]}"].title.text = None
    for note in figure.layout.annotations:
        if note[f"{letter}ref"] == "paper":
            if letter == "x" and note.xanchor == "center":
                room = pixels * steps[::2].min() + _GAP + 20
                note.text = "<br>".join(wrapped(unmarked(n), room) for n in note.text.split("<br>"))
            note[letter] = float(np.interp(note[letter], old, new))


def _thin_labels(figure: Figure, across: int, down: int) -> list[str]:
    """Drop or turn the tick labels that no longer fit. Return a caption line if words went."""
    panels = {trace.xaxis or "x": trace for trace in figure.select_traces({"type": "heatmap"})}
    is_thinned = False
    for axis in figure.select_xaxes():
        name = axis.plotly_name.replace("axis", "")
        pixels = across * np.ptp(axis.domain or (0, 1))
        if axis.title.text and _CHARACTER * len(axis.title.text) > pixels + _GAP:
            axis.title.text = axis.title.text.split(" (")[0]
        if not axis.ticktext:
            continue
        if name in panels:
            other = figure.layout[f"yaxis{name[1:]}"]
            values = np.nan_to_num(abs(np.array(panels[name].z, float) - (panels[name].zmid or 0)))
            heights = down * np.ptp(other.domain or (0, 1))
            is_thinned |= _thin(axis, values.max(0), pixels) | _thin(other, values.max(1), heights)
            size = dot_size(min(pixels / values.shape[1], heights / len(values)))
            dots = {"size": size, "line": {"width": size / 5}}
            figure.update_traces(marker=dots, selector={"mode": "markers", "xaxis": name})
        if _label_length(axis) > pixels / len(axis.ticktext):
            one_line = [str(label).replace("<br>", " ") for label in axis.ticktext]
            axis.update(tickangle=-90, ticktext=one_line)
    return ["Only the strongest tokens are labelled."] if is_thinned else []


def _thin(axis: Any, strengths: np.ndarray, pixels: float) -> bool:
    """Keep the labels of an axis that fit: numbers at an even step, or the strongest words.

    `strengths` has the largest absolute effect in each of the heatmap's columns or rows along this
    axis. Returns whether any word is left without a label.
    """
    labels = dict(zip(axis.tickvals or (), axis.ticktext or (), strict=True))
    if are_numbers := all(str(label).isdigit() for label in labels.values()):
        kept = list(labels)[:: max(1, math.ceil(len(labels) * 22 / pixels))]
    else:
        labelled = np.where(np.isin(range(len(strengths)), list(labels)), strengths, -1)
        kept = [place for place in spaced(labelled, pixels) if place in labels]
    if len(kept) < len(labels):
        axis.update(tickvals=kept, ticktext=[labels[place] for place in kept], ticks="outside")
    return not are_numbers and len(kept) < len(strengths)


def _label_length(axis: Any) -> int:
    """The length in pixels of an axis's longest tick label."""
    lines = [line for label in axis.ticktext or ["0.00"] for line in str(label).split("<br>")]
    return round(_CHARACTER * max(len(unmarked(line)) for line in lines))


def _label_depth(axis: Any) -> int:
    """How many pixels an x axis's tick labels reach down, at their angle."""
    lines = max(str(label).count("<br>") + 1 for label in axis.ticktext or [""])
    slant = abs(math.sin(math.radians(axis.tickangle or 0)))
    return round(max(_LINE * lines, slant * _label_length(axis) + 8))
