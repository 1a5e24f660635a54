"""`trace`: how well a frozen decoder reads mental states from each layer of the encoder."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np
import xarray as xr

from tomlens.edits.sites import layer_axis
from tomlens.engine.model.identity import identify
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.text.placeholders import Script
from tomlens.errors import TomlensError, check_choice
from tomlens.results.statistics import best_options
from tomlens.stories.dialogues.dialogue import NON_MENTAL, Dialogue, check_dialogues
from tomlens.stories.items import group_labels
from tomlens.stories.replies import INVALID
from tomlens.studies.costom.results.trace import CONDITIONS, Trace, traced
from tomlens.studies.costom.transfer import Route, StateTransfer, script_pieces, scripts, tail


@public_method(without=["metric"])
def trace(
    model: Model,
    dialogues: Iterable[Dialogue],
    *,
    layers: int | Iterable[int] | None = None,
    site: str = "resid_post",
    into_layer: int = 0,
    **options: Unpack[RunOptions],
) -> Trace:
    """Bridge each layer into a frozen decoder, and ask it for desires, beliefs and intentions.

    Args:
        dialogues: Validation data: the result's `.layer` is chosen on them.
        site: "resid_post" or "resid", where states are both read and written.
        into_layer: The decoder's layer that they are written to.
        edits: Act on the encoder and on the plain text, never on the decoder.
    """
    listed = check_dialogues(dialogues)
    check_choice("site", site, ("resid_post", "resid"))
    experiment = Experiment(model, **options)
    layers = experiment.view.resolve_layers(layers)
    transfer, groups = (
        StateTransfer(experiment, Route(None, into_layer, site)),
        group_labels(listed),
    )
    own = scripts(
        experiment, listed, (map(tail, traced(d) if _is_labelled(d) else ()) for d in listed)
    )
    donors = _donors(listed, groups, own, experiment)

    shape = len(listed), len(layers), len(CONDITIONS), max(len(s.tails) for s in own)
    # A dialogue's states are read once: for its own questions, and for those it is the donor to.
    askers = [[(index, 0)] for index in range(len(own))]
    for index, donor in enumerate(donors):
        askers[donor].append((index, 1))

    def choices(index: int) -> np.ndarray:
        """By row: from the plain text, from no states, and then from its states for each asker."""
        script = own[index]
        rows = np.full((2 + len(askers[index]), len(layers), shape[-1]), INVALID, np.int8)
        (plain,) = transfer.score(script, [transfer.plain(script)], is_plain=True)
        (empty,) = transfer.score(script, [transfer.slotted(script, None)], is_plain=False)
        rows[0, :, : len(plain)], rows[1, :, : len(plain)] = (
            best_options(plain),
            best_options(empty),
        )
        tails = list(dict.fromkeys(item for n, _ in askers[index] for item in own[n].tails))
        shared = replace(script, tails=tails)
        readings = [transfer.slotted(shared, one) for one in transfer.states(script, layers)]
        found = np.array(list(map(best_options, transfer.score(script, readings, is_plain=False))))
        for row, (n, _) in zip(rows[2:], askers[index], strict=True):
            row[:, : len(own[n].tails)] = found[:, list(map(tails.index, own[n].tails))]
        return rows

    chosen = np.full(shape, INVALID, np.int8)
    found = experiment.loop.map("trace", script_pieces(own), choices, unit="dialogues")
    for index, rows in enumerate(found):
        for row, (n, condition) in zip(rows, [(index, 2), (index, 3), *askers[index]], strict=True):
            chosen[n, :, condition] = row
    data = xr.Dataset(
        {"choice": (("dialogue", "layer", "condition", "ask"), chosen)},
        {
            "layer": layer_axis(site, layers),
            "condition": list(CONDITIONS),
            "group": ("dialogue", groups),
            "tokens": ("dialogue", [len(script.head) for script in own]),
            "donor_tokens": ("dialogue", [len(own[donor].head) for donor in donors]),
        },
    )
    record = experiment.record(listed, {"layers": layers, "site": site, "into": int(into_layer)})
    return Trace(data, listed, record | {"fitted_on": identify(experiment.view)}).issue_warnings()


def _is_labelled(dialogue: Dialogue) -> bool:
    return any(ask.state != NON_MENTAL for ask in traced(dialogue))


def _donors(
    dialogues: Sequence[Dialogue], groups: list[str], own: Sequence[Script], experiment: Experiment
) -> list[int]:
    """The dialogue nearest in length, among those of other conversations and other labels."""
    lengths, names = np.array([len(script.head) for script in own]), np.array(groups)
    _, labels = np.unique(
        [str([ask.answer for ask in traced(d) if ask.state != NON_MENTAL]) for d in dialogues],
        return_inverse=True,
    )
    rng, donors = np.random.default_rng(experiment.seed), []
    for index, script in enumerate(own):
        longest = max(len(t.prompt) + max(map(len, t.answers)) - 1 for t in script.tails)
        fits = lengths + longest <= experiment.view.cfg.n_ctx
        others = np.flatnonzero((names != names[index]) & (labels != labels[index]) & fits)
        if not len(others):
            raise TomlensError(
                f"In {script.name}: no other conversation has other labels, so there is no donor "
                "to compare with. Add conversations."
            )
        distance = abs(lengths[others] - lengths[index])
        donors.append(int(rng.choice(others[distance == distance.min()])))
    return donors
