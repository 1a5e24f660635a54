"""The sentences in which `tomlens.report` answers its questions. Each claims only what is shown.

They are made from patching sweeps. A sweep is a `Grid` with an effect for each *cell*: a layer, and
a head or a position (a *column*). The *gap* is the mean difference in the metric between the clean
and the corrupt prompts. Effects are shares of it if `can_normalize`, and otherwise *raw*, in the
metric's units. A *group* or *scenario* is the pairs of prompts that share a story. The *family-wise
test* finds the cells with an effect, with a correction for testing all of them.
"""

from itertools import groupby

import numpy as np
import xarray as xr
from scipy.stats import hypergeom

from tomlens.methods.probes.result import Probes
from tomlens.results.cells import Cell, label
from tomlens.results.grid import Grid
from tomlens.results.statistics import ALPHA, MIN_GROUPS_TO_FLIP, mean_estimate


def in_the_stream(resid: Grid) -> str:
    """Say where the residual stream carries the effect.

    The sweep's warnings are added here, once, though they hold for the later answers too.
    """
    swept = resid.raw["layer"].values.tolist()
    step = swept[1] - swept[0] if swept[1:] else 1
    said = [_places(resid, swept)]
    if step > 1:
        said.append(f"One layer in {step} was swept.")
    if any(pair.group is None for pair in resid.pairs):
        said.append("Pairs with no group count as scenarios of their own, even if they are not.")
    return " ".join([*said, *resid.warnings()])


def _places(resid: Grid, swept: list[int]) -> str:
    """List the positions and layers at which a patch restores a third of the gap or more."""
    if not resid.can_normalize:
        return f"With a gap of {resid.gap} on these pairs, there may be no effect to locate."
    is_carried = ((resid.effect >= 1 / 3) & (resid.interval.sel(bound="low") > 0)).transpose()
    places = [
        (layers[0], f"{_name_column(column)} in {_name_layers(layers, swept)}")
        for column in is_carried
        if (layers := column["layer"].values[column.values].tolist())
    ]
    if not places:
        return (
            f"No place is shown to carry a third of the gap. The strongest: {_strongest(resid, 1)}."
        )
    listed = "; ".join(text for _, text in sorted(places, key=lambda place: place[0]))
    return f"The residual stream carries at least a third of the gap at {listed}."


def in_the_heads(heads: Grid, specific: Grid | None, k: int) -> str:
    """Say which heads carry the effect, naming up to three of the strongest and no more than `k`.

    `specific` is the sweep `heads` minus the same sweep on control stories with no mind in them, so
    it holds what is specific to belief. It is None if the pairs have no such control.
    """
    if (groups := heads.counted_groups) < MIN_GROUPS_TO_FLIP:
        tested = f"Not tested: a head needs {MIN_GROUPS_TO_FLIP} scenarios, and there are {groups}"
    else:
        marked = heads.significant.values.ravel() & (abs(_effects(heads)) > _min_effect(heads))
        tested = (
            f"At the last token, {marked.sum()} of {heads.raw.size} heads pass the family-wise test"
        )
        tested += " with over 1% of the gap" if heads.can_normalize else ""
    top = heads.top(max(1, min(3, k, len(large_cells(heads)))))
    text = f"{tested}. The strongest: {_strongest(heads, len(top))}."
    if groups > 1:
        text += f" On scenarios that did not choose it, the first gives {top[0].held_out:.2f}."
    if specific is None:
        return f"{text} With no non-mental control, they may only copy the answer."
    if not specific.can_normalize:
        return f"{text} The stories or their non-mental control have no clear gap to compare by."
    stronger = significant_cells(specific)
    left = [cell for cell in significant_cells(heads) if cell in stronger]
    if names := ", ".join(label(cell.layer, cell.head, None) for cell in left):
        return f"{text} Stronger for a belief than in a story with no mind in it: {names}."
    return f"{text} None is shown to be specific to belief, beside a story with no mind in it."


def large_cells(grid: Grid) -> list[Cell]:
    """The cells with over 1% of the gap, strongest first."""
    count = int((_effects(grid) > _min_effect(grid)).sum())
    return list(grid.top(count)) if count else []


def significant_cells(grid: Grid) -> list[Cell]:
    """The heads among `large_cells` that pass the family-wise test."""
    return [c for c in large_cells(grid) if grid.significant.sel(layer=c.layer, head=c.head)]


def same_heads(heads: Grid, k: int, probes: Probes) -> str:
    """Say whether the heads that patching finds have the best probes more often than by chance.

    Up to `k` significant heads are compared with as many of the heads whose linear probes are most
    accurate, by a hypergeometric test. Probes that tie are all counted among the best, or none is:
    ranking them would favour early layers.
    """
    if not (chosen := significant_cells(heads)[:k]):
        return "Not tested: no head passes the family-wise test in patching."
    if not probes.is_decodable:
        return "Not tested: the probes are not shown to decode anything."
    accuracy, cells = probes.accuracy.values, probes.cell_indices(chosen)
    kth = np.sort(accuracy, axis=None)[-len(cells)]
    choices = (marks for marks in (accuracy >= kth, accuracy > kth) if marks.any())
    is_top = min(choices, key=lambda marks: abs(marks.sum() - len(cells)))
    shared, n_top = [cell for cell in cells if is_top[cell]], int(is_top.sum())
    p = hypergeom.sf(len(shared) - 1, accuracy.size, n_top, len(cells))
    names = ", ".join(map(probes.cell_name, shared))
    # Depth alone makes a head easier to probe and stronger to patch, so compare within a layer.
    right = probes.correct.astype(float)
    beyond = np.mean([right[:, y, x] - right[:, y].mean(1) for y, x in cells], axis=0)
    lead = mean_estimate(beyond, probes.groups[probes.tested], probes.seed)
    verdict = "More than by chance" if p <= ALPHA else "Not shown to be"
    if p <= ALPHA and not lead.low > 0:
        verdict += ", though depth alone may explain it"
    ties, named = ", with ties" if n_top > len(cells) else "", f" ({names})" if names else ""
    return (
        f"{verdict}: {len(shared)} of the {len(cells)} heads that patching finds are among the "
        f"{n_top} best probes{ties}{named}; "
        f"chance gives {len(cells) * n_top / accuracy.size:.1f}, p = {p:.3f}. Their probes test "
        f"{lead:+.2f} from the mean of their layers."
    )


def _effects(grid: Grid) -> np.ndarray:
    """Every cell's effect: as a share of the gap, or raw where the gap is too small."""
    return (grid.effect if grid.can_normalize else grid.raw).values.ravel()


def _min_effect(grid: Grid) -> float:
    """The effect that a cell must exceed to count, in the unit of `_effects`."""
    return 0.01 if grid.can_normalize else grid.noise_floor


def _strongest(grid: Grid, k: int) -> str:
    said = (grid.describe_cell(cell) for cell in grid.top(k))
    return f"{'; '.join(said)} ({grid.unit(grid.can_normalize)})"


def _name_column(column: xr.DataArray) -> str:
    if "token" in column.coords:
        return f"token {column['position'].item()} “{column['token'].item().strip()}”"
    return "the last token" if (name := column["position"].item()) == "last" else f"“{name}”"


def _name_layers(layers: list[int], swept: list[int]) -> str:
    """Name layers, as in "layers 0 to 4, 8".

    `swept` lists the layers that were patched, which may skip some. Neighbours in that list are
    joined into a range.
    """
    runs = [list(run) for is_in, run in groupby(swept, layers.__contains__) if is_in]
    spans = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layers {spans}" if len(layers) > 1 else f"layer {spans}"
