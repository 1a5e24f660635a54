"""A steering vector from pairs: the mean of clean − corrupt."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np

from tomlens.edits.places import At, Where, resolve_places
from tomlens.edits.steering import Push, Steering, unit_length
from tomlens.engine.model.identity import identify
from tomlens.engine.model.view import Model
from tomlens.engine.run.activations import read_values
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, check_number, warn
from tomlens.results.statistics import group_sums
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair, check_pairs, scenarios


@public_method(without=["edits", "metric", "seed"])
def contrast_steering(
    model: Model,
    pairs: Iterable[Pair],
    where: Where,
    *,
    site: str | None = None,
    alpha: float = 1.0,
    at: At = None,
    read_at: str = "last",
    **options: Unpack[RunOptions],
) -> Steering:
    """Add alpha × the mean of clean − corrupt: 1 moves corrupt prompts onto the clean mean.

    Args:
        where: `.top(k)`, a list of `(layer, head)`, or layers with a `site` such as "resid".
        at: Where it is added; by default "reply", or a cell's own span.
        read_at: Where it is measured: "last", or the mean over "all" tokens or over a span.
    """
    pairs = check_pairs(pairs)
    check_number("alpha", alpha)
    places = resolve_places(where, site, at, "reply")
    if read_at in ("each", "spans") or any(place.site == "pattern" for place in places):
        raise TomlensError("A contrast is read at one column, of any site but 'pattern'.")
    experiment = Experiment(model, **options)
    for place in places:
        experiment.view.check_place(*place[:3])
    encoded, pushes = experiment.encode(pairs), []

    for name in dict.fromkeys(place.site for place in places):
        here = [place for place in places if place.site == name]
        values = read_values(experiment, encoded, name, read_at, sorted({p.layer for p in here}))
        difference = (values.sel(side="clean") - values.sel(side="corrupt")).transpose("pair", ...)
        for place in here:
            index = {"layer": place.layer} | ({} if place.head is None else {"head": place.head})
            parts = group_sums(difference.sel(index).values / len(pairs), group_labels(pairs))
            vector = parts.sum(0)
            if not np.isfinite(vector).all():
                raise TomlensError(
                    f"Some pair has no finite values at {read_at!r}. Choose another."
                )
            length = float(np.linalg.norm(vector))
            pushes.append(
                Push(*place, unit_length(vector), length, float(alpha), parts.astype(np.float32))
            )
    if not any(push.sigma for push in pushes):
        warn(f"The two sides do not differ at {read_at!r} there, so this steering does nothing.")
    record = experiment.record(pairs, {"alpha": float(alpha), "read_at": read_at})
    record |= {"method": "contrast", "scenarios": sorted(set().union(*map(scenarios, pairs)))}
    return Steering(pushes, [identify(experiment.view)], record)
