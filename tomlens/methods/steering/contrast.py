"""`contrast_steering`: steering vectors from the mean difference between paired prompts.

A pair's two prompts, *clean* and *corrupt*, differ in one respect, such as whether a character saw
an event. A vector is made for each *place*: a site (a kind of activation), a layer and perhaps a
head. It is stored as a `Push`, with a unit direction `theta` and a length `sigma`. What each
*scenario*, the pairs that share a story, adds to it is kept too, so that `validate` can build
control vectors in which some scenarios have clean and corrupt swapped.
"""

from collections.abc import Iterable
from typing import TypedDict, Unpack

import numpy as np

from tomlens.edits.places import At, Where, resolve_places
from tomlens.edits.steering import Push, Steering, unit_length
from tomlens.engine.model.identity import identify
from tomlens.engine.model.view import Model
from tomlens.engine.run.activations import read_values
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, check_number, warn
from tomlens.results.record import Record
from tomlens.results.statistics import group_sums
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair, check_pairs, scenarios


class ContrastArguments(TypedDict):
    """The stored arguments of `contrast_steering`."""

    alpha: float
    read_at: str


class ContrastRecord(Record[ContrastArguments]):
    """The record of a contrast steering, with the scenarios that its vectors were measured on."""

    method: str
    scenarios: list[str]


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
    """Make steering vectors from the mean activation on clean prompts minus that on corrupt ones.

    Args:
        model: The model, as `tomlens.load_model` returns it.
        pairs: The pairs whose two prompts are contrasted.
        where: The places to steer: `sweep.top(k)`, a list of `(layer, head)`, or layers.
        site: The site of those layers, such as "resid".
        alpha: The strength. At 1, the corrupt prompts' mean is moved onto the clean prompts' mean.
        at: The tokens that the vector is added to. By default "reply", which is the last prompt
            token and all after it, or the span at which a cell of `sweep.top(k)` was found.
        read_at: Where activations are measured: "last", or the mean over "all" tokens or a span.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        A `Steering`, to give as `edits=` or to `tomlens.intervene`.

    Examples:
        >>> steering = tomlens.contrast_steering(model, pairs, [1], site="resid", alpha=2)
        >>> list(steering.vectors)
        [('resid', 1, None)]
        >>> steered = tomlens.evaluate(model, pairs, edits=steering, controls=False)
    """
    pairs = check_pairs(pairs)
    check_number("alpha", alpha)
    places = resolve_places(where, site, at, "reply")
    if read_at in ("each", "spans") or any(place.site == "pattern" for place in places):
        raise TomlensError("A contrast is read at one column, of any site but 'pattern'.")
    experiment = Experiment(model, **options)
    places = [p._replace(layer=experiment.view.resolve_layers(p.layer)[0]) for p in places]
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
            theta, length = unit_length(vector), float(np.linalg.norm(vector))
            pushes.append(Push(*place, theta, length, float(alpha), parts.astype(np.float32)))
    if not any(push.sigma for push in pushes):
        warn(f"The two sides do not differ at {read_at!r} there, so this steering does nothing.")
    record = ContrastRecord(
        **experiment.record(pairs, ContrastArguments(alpha=float(alpha), read_at=read_at)),
        method="contrast",
        scenarios=sorted(set().union(*map(scenarios, pairs))),
    )
    return Steering(pushes, [identify(experiment.view)], dict(record))
