"""The report's sentences. Each says only what its numbers show."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import xarray as xr
from scipy.stats import hypergeom

from tomlens.errors import counted
from tomlens.results.cells import Cells, label
from tomlens.results.grid import Grid
from tomlens.results.probes import Probes
from tomlens.results.statistics import ALPHA, Estimate, mean_estimate


def in_the_stream(resid: Grid) -> str:
    if not resid._shares_mean_something:
        return (
            f"With a gap of {resid.gap} on these pairs, shares of it mean nothing, and there may "
            f"be no effect to locate. The largest raw change is in {_strongest(resid, 1)}."
        )
    is_carried = ((resid.effect >= 1 / 3) & (resid.interval.sel(bound="low") > 0)).transpose()
    swept = resid.raw["layer"].values.tolist()
    places = [
        (layers[0], f"{_column(column)} in {_layers(layers, swept)}")
        for column in is_carried
        if (layers := column["layer"].values[column.values].tolist())
    ]
    if not places:
        return f"No one place carries a third of the gap. The strongest is {_strongest(resid, 1)}."
    step = swept[1] - swept[0] if swept[1:] else 1
    skipped = f" One layer in {step} was swept." * (step > 1)
    listed = "; ".join(text for _, text in sorted(places, key=lambda place: place[0]))
    return f"The residual stream carries at least a third of the gap at {listed}.{skipped}"


def in_the_heads(heads: Grid, specific: Grid | None, k: int) -> str:
    if (groups := heads._counted_groups) < 6:
        tested = f"With {counted(groups, 'scenario')}, no head can pass the family-wise test"
    else:
        found = f"{len(_notable(heads, abs))} of {heads.raw.size} heads"
        tested = f"At the last token, {found} pass the family-wise test with over 1% of the gap"
    text = f"{tested}. The strongest: {_strongest(heads, min(3, k))}."
    if specific is None:
        return f"{text} With no photograph control, they may only copy the answer."
    names = ", ".join(label(layer, head, None) for layer, head in _notable(specific, np.positive))
    if names:
        return f"{text} Stronger for a belief than for an outdated photograph: {names}."
    return f"{text} None is shown to be specific to belief, beside an outdated photograph."


def same_heads(chosen: Cells, probes: Probes) -> str:
    """Probes that tie on select are all in or all out: a ranking would favour early layers."""
    select, cells = probes.accuracy_on("select").values, probes._cells(chosen)
    kth = np.sort(select, axis=None)[-len(cells)]
    choices = (marks for marks in (select >= kth, select > kth) if marks.any())
    is_top = min(choices, key=lambda marks: abs(marks.sum() - len(cells)))
    shared, n_top = [cell for cell in cells if is_top[cell]], int(is_top.sum())
    p = hypergeom.sf(len(shared) - 1, select.size, n_top, len(cells))
    names = ", ".join(map(probes._cell_name, shared))
    # Depth alone makes a head both easier to probe and stronger to patch.
    right = probes._right.astype(float)
    beyond = np.mean([right[:, y, x] - right[:, y].mean(1) for y, x in cells], axis=0)
    lead = mean_estimate(beyond, probes._groups[probes._tested], probes._seed)
    verdict = "More than by chance" if p <= ALPHA else "Not shown to be"
    return (
        f"{verdict}: {len(shared)} of the {len(cells)} heads that patching finds are among the "
        f"{n_top} best probes{', with ties' * (n_top > len(cells))}{f' ({names})' * bool(names)}; "
        f"chance gives {len(cells) * n_top / select.size:.1f}, p = {p:.3f}. Their probes test "
        f"{lead:+.2f} from the mean of their layers."
    )


def _notable(grid: Grid, size: Callable[[Any], Any]) -> list[list[int]]:
    """With little noise, the test also marks effects that are next to nothing."""
    shares = grid.effect if grid._shares_mean_something else grid.raw / (abs(grid.gap.value) or 1)
    return np.argwhere((grid.significant & (size(shares) > 0.01)).values).tolist()


def _strongest(grid: Grid, k: int) -> str:
    panel, dims = grid._panel(grid._shares_mean_something), grid.raw.dims
    said = []
    for cell in grid.top(k):
        here = panel.sel(dict(zip(dims, cell, strict=True)))
        value = Estimate(*(here[name].item() for name in ("value", "low", "high")))
        said.append(f"{label(cell.layer, cell.head, cell.position)}, {value}")
    return "; ".join(said)


def _column(column: xr.DataArray) -> str:
    if "token" in column.coords:
        return f"token {column['position'].item()} “{column['token'].item().strip()}”"
    return "the last token" if (name := column["position"].item()) == "last" else f"“{name}”"


def _layers(layers: list[int], swept: list[int]) -> str:
    runs = [list(run) for is_in, run in groupby(swept, layers.__contains__) if is_in]
    spans = ", ".join(f"{run[0]}" + f" to {run[-1]}" * (len(run) > 1) for run in runs)
    return f"layer{'s' * (len(layers) > 1)} {spans}"
