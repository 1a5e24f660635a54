"""`patch`: one edit for each cell of a grid."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from tomlens.engine.adapter import Model
from tomlens.engine.columns import (
    check_strict,
    choose_columns,
    column_tokens,
    count_unpatched,
)
from tomlens.engine.edits import Edit, Pass
from tomlens.engine.experiment import (
    CLEAN,
    CORRUPT,
    EDITED,
    MARGIN,
    METRIC,
    Experiment,
    unedited_data,
)
from tomlens.engine.metrics import Metric
from tomlens.engine.prompt_format import Format
from tomlens.engine.sites import HOOKS, PER_HEAD, layer_axis
from tomlens.engine.tokens import TokenPair
from tomlens.errors import TomlensError, check_choice
from tomlens.patching.noising import noised
from tomlens.patching.rules import Rule, Side, swap
from tomlens.results.edits import GivenEdits
from tomlens.results.pair_result import right_sides
from tomlens.results.sweep import Sweep
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair, check_pairs


def patch(
    model: Model,
    pairs: Iterable[Pair],
    site: str,
    *,
    at: str | None = None,
    layers: int | Iterable[int] | None = None,
    direction: str = "denoise",
    align: str = "end",
    only: str | None = None,
    engine: str = "auto",
    ablation: str | None = None,
    noise: float | None = None,
    edits: GivenEdits = None,
    metric: str | Metric = "logit_diff",
    format: Format | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Sweep:
    """Patch one cell at a time, and score every pair in every cell.

    Args:
        site: "resid", "resid_post", "attn", "mlp", or per head: "head", "q", "k", "v", "pattern".
        at: "each" token, each of the "spans", the "last" token, "all" at once, or a span's name.
            By default "last" for per-head sites; else "each" where all pairs align to the same
            columns; else "spans".
        layers: By default all.
        direction: "denoise" runs corrupt and writes in clean values; "noise" is the reverse.
        align: "end" matches stretches of unequal length end to end; "strict" refuses them.
        only: "correct" keeps the pairs that the model gets right on both sides.
        engine: "auto", "fast" (an error if it cannot serve) or "reference".
        ablation: "zero", "mean" or "resample": run clean and write that in, whatever `direction`.
        noise: In place of the corrupt prompt, run the clean one with Gaussian noise on the
            embeddings of the tokens that differ, of so many of their standard deviations.
        edits: Edits that hold in every run, the clean and the corrupt one too.
        metric: "logit_diff", "mean_logit_diff", "first_token", "probability", "kl", or a
            function from a readout to one score for each of its rows.
        seed: For resampling, intervals and the family-wise test.
    """
    pairs = check_pairs(pairs)
    check_choice("site", site, HOOKS)
    check_choice("direction", direction, ("denoise", "noise"))
    check_choice("align", align, ("end", "strict"))
    check_choice("value of only", only, ("correct", None))
    experiment = Experiment(
        model,
        format=format,
        engine=engine,
        progress=progress,
        metric=metric,
        seed=seed,
        edits=edits,
    )
    layers = experiment.adapter.resolve_layers(layers)
    encoded, groups = experiment.encode(pairs), group_labels(pairs)
    if noise is not None:
        encoded = noised(experiment, encoded, noise, ablation or only)
    if at is None and site in PER_HEAD:
        at = "last"
    columns = choose_columns(encoded, at, linked=ablation is None)
    if ablation is None and (align == "strict" or site == "pattern"):
        check_strict(encoded, columns, same_positions=site == "pattern")
    rule = Rule(experiment, encoded, groups, columns, site, ablation)

    kept, counts = list(range(len(pairs))), {}
    if only:
        kept = _correct(experiment, pairs, encoded)
        counts = {"kept": {"pairs": len(kept), "of": len(pairs)}}
    pairs = [pairs[index] for index in kept]

    direction = "noise" if ablation else direction
    side: Side = "corrupt" if direction == "denoise" else "clean"
    data = _run(rule, kept, pairs, layers, side)
    data = data.assign_coords(pair=kept, group=("pair", [groups[index] for index in kept]))
    if columns.at == "each":
        data.coords["token"] = "position", column_tokens(experiment.encoder, encoded, columns)

    arguments: dict[str, Any] = {
        "site": site,
        "at": columns.at,
        "layers": layers,
        "direction": direction,
    }
    arguments |= {} if noise is None else {"noise": float(noise)}
    record = experiment.record(pairs, **arguments, align=align, only=only, ablation=ablation)
    return Sweep(data, pairs, record | counts | {"notes": columns.notes})._warned()


def _correct(experiment: Experiment, pairs: list[Pair], encoded: list[TokenPair]) -> list[int]:
    margins = experiment.score("keep correct pairs", encoded)[..., MARGIN]
    right = right_sides(pairs, margins[:, CLEAN], margins[:, CORRUPT])["both"]
    if not right.any():
        raise TomlensError(
            f"The model gets none of the {len(pairs)} pairs right on both sides, so only='correct' "
            "keeps nothing. Leave it out, or see tomlens.evaluate for a wording that works."
        )
    return np.flatnonzero(right).tolist()


def _run(
    rule: Rule, kept: list[int], pairs: list[Pair], layers: list[int], side: Side
) -> xr.Dataset:
    experiment, columns = rule.experiment, rule.columns
    tokens = [rule.pairs[index] for index in kept]
    n_heads = experiment.adapter.heads(rule.site)
    heads: Sequence[int | None] = [None] if n_heads is None else range(n_heads)
    shape = (len(layers), len(columns.names), len(heads))
    n_cells = int(np.prod(shape))

    of_kept = replace(columns, by_pair=[columns.by_pair[index] for index in kept])
    has_ceiling = rule.ablation is None and count_unpatched(tokens, of_kept) > 0
    # A block's parts can bring in what unpatched tokens hold, so their bound lies after it.
    stream = "resid" if rule.site == "resid" else "resid_post"

    def passes(index: int) -> list[Pass]:
        item, pair = rule.item(index, side), rule.pairs[index]
        edits = [
            edit
            for layer in layers
            for column in range(len(columns.names))
            for edit in rule.edits(index, side, column, layer, heads)
        ]
        if has_ceiling:
            everything = swap(pair, choose_columns([pair], "all").by_pair[0][0], side)
            edits += [Edit(stream, layer, None, *everything) for layer in layers]
        return [Pass(item, (edit,)) for edit in edits]

    rule.prepare(layers)
    n_passes = n_cells + has_ceiling * len(layers)
    scores = experiment.score(f"patch {rule.site}", tokens, map(passes, kept), n_passes)
    edited = scores[:, EDITED, METRIC]

    coords: dict[str, Any] = {"layer": layer_axis(rule.site, layers)}
    coords |= {} if n_heads is None else {"head": list(heads)}
    coords |= {"position": columns.names} if columns.swept else {}
    grid = xr.DataArray(
        edited[:, :n_cells].reshape(len(kept), *shape).swapaxes(2, 3).copy(),
        dims=("pair", "layer", "head", "position"),
    )
    grid = grid.squeeze([dim for dim in ("head", "position") if dim not in coords])
    data = unedited_data(pairs, scores).assign(scores=grid).assign_coords(coords)
    if has_ceiling:
        data["ceiling"] = ("pair", "layer"), edited[:, n_cells:].copy()
    return data
