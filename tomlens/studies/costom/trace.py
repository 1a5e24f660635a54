"""`trace`: how well a frozen decoder reads mental states from each layer of the encoder.

This is the first step of CoSToM (`tomlens.costom`). The *encoder* is the model's run on a dialogue.
The *decoder* is a second, unedited run, which gets the encoder's hidden states in place of the
text, and answers questions on the speakers' desires, beliefs and intentions (`transfer.py`). In a
tokenized dialogue, `head` is the dialogue's own tokens, and `tails` are the questions that follow
it.
"""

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
from tomlens.engine.text.placeholders import TextWithRequests
from tomlens.errors import TomlensError, check_choice
from tomlens.results.statistics import best_options
from tomlens.stories.dialogues.dialogue import NON_MENTAL, Dialogue, check_dialogues
from tomlens.stories.items import group_labels
from tomlens.stories.replies import INVALID
from tomlens.studies.costom.results.trace import (
    CONDITIONS,
    Trace,
    TraceArguments,
    TraceRecord,
    traced,
)
from tomlens.studies.costom.transfer import (
    Route,
    StateTransfer,
    dialogue_pieces,
    encode_dialogues,
    tail,
)

# The indices of the conditions, in which the model gets the dialogue's own states, another
# dialogue's states, the text itself, or placeholder tokens with no states written in.
_OWN, _DONOR, _PLAIN, _UNPATCHED = range(len(CONDITIONS))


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
    """Find the layer from which a frozen decoder best reads desires, beliefs and intentions.

    Each layer's states of a dialogue are written into placeholder tokens of a second run, the
    decoder, which then answers questions. The control is the same with the states of another
    dialogue, the donor.

    Args:
        model: The model, which is both encoder and decoder.
        dialogues: Labelled dialogues. They serve as validation data, since the result's `.layer` is
            chosen on them.
        layers: The layers to read. By default all.
        site: "resid_post" or "resid", where states are both read and written.
        into_layer: The decoder's layer that they are written to.
        **options: The common arguments: see `tomlens.RunOptions`. `edits` act on the encoder and on
            the plain text, never on the decoder.

    Returns:
        The accuracy of each layer and of the controls, with the most readable `.layer`.

    Examples:
        >>> trace = tomlens.costom.trace(model, tomlens.stories.negotiations(2), layers=[0])
        >>> trace.accuracy.dims
        ('layer', 'condition', 'state')
    """
    listed = check_dialogues(dialogues)
    check_choice("site", site, ("resid_post", "resid"))
    experiment = Experiment(model, **options)
    layers = experiment.view.resolve_layers(layers)
    transfer = StateTransfer(experiment, Route(None, into_layer, site))
    groups = group_labels(listed)
    tails = (map(tail, traced(d) if _is_labelled(d) else ()) for d in listed)
    own = encode_dialogues(experiment, listed, tails)
    donors = _donors(listed, groups, own, experiment)

    shape = len(listed), len(layers), len(CONDITIONS), max(len(s.tails) for s in own)
    # A dialogue's states are read once: for its own questions, and for those it is the donor to.
    askers = [[(index, _OWN)] for index in range(len(own))]
    for index, donor in enumerate(donors):
        askers[donor].append((index, _DONOR))

    def choices(index: int) -> np.ndarray:
        """The options chosen with one dialogue, over row, layer and question.

        Row 0 is from its text, and row 1 from placeholders alone. Each further row is from its
        states, on the questions of one of its `askers`: itself, or a dialogue that it is donor to.
        """
        encoded = own[index]
        rows = np.full((2 + len(askers[index]), len(layers), shape[-1]), INVALID, np.int8)
        (plain,) = transfer.score(encoded, [transfer.plain(encoded)], is_plain=True)
        (empty,) = transfer.score(encoded, [transfer.with_states(encoded, None)], is_plain=False)
        rows[0, :, : len(plain)] = best_options(plain)
        rows[1, :, : len(empty)] = best_options(empty)
        tails = list(dict.fromkeys(item for n, _ in askers[index] for item in own[n].tails))
        shared = replace(encoded, tails=tails)
        readings = [transfer.with_states(shared, one) for one in transfer.states(encoded, layers)]
        found = np.array(list(map(best_options, transfer.score(encoded, readings, is_plain=False))))
        for row, (n, _) in zip(rows[2:], askers[index], strict=True):
            row[:, : len(own[n].tails)] = found[:, list(map(tails.index, own[n].tails))]
        return rows

    chosen = np.full(shape, INVALID, np.int8)
    found = experiment.loop.map("trace", dialogue_pieces(own), choices, unit="dialogues")
    for index, rows in enumerate(found):
        places = [(index, _PLAIN), (index, _UNPATCHED), *askers[index]]
        for row, (n, condition) in zip(rows, places, strict=True):
            chosen[n, :, condition] = row
    data = xr.Dataset(
        {"choice": (("dialogue", "layer", "condition", "ask"), chosen)},
        {
            "layer": layer_axis(site, layers),
            "condition": list(CONDITIONS),
            "group": ("dialogue", groups),
            "tokens": ("dialogue", [len(encoded.head) for encoded in own]),
            "donor_tokens": ("dialogue", [len(own[donor].head) for donor in donors]),
        },
    )
    arguments = TraceArguments(layers=layers, site=site, into=int(into_layer))
    fitted_on = identify(experiment.view)
    record: TraceRecord = {**experiment.record(listed, arguments), "fitted_on": fitted_on}
    return Trace(data, listed, record).issue_warnings()


def _is_labelled(dialogue: Dialogue) -> bool:
    return any(ask.state != NON_MENTAL for ask in traced(dialogue))


def _donors(
    dialogues: Sequence[Dialogue],
    groups: list[str],
    own: Sequence[TextWithRequests],
    experiment: Experiment,
) -> list[int]:
    """For each dialogue, the index of its donor.

    That is the dialogue nearest in length that is of another conversation and has other answers.
    """
    lengths, names = np.array([len(encoded.head) for encoded in own]), np.array(groups)
    answers = ([ask.answer for ask in traced(d) if ask.state != NON_MENTAL] for d in dialogues)
    labels = np.unique(list(map(str, answers)), return_inverse=True)[1]
    rng, donors = np.random.default_rng(experiment.seed), []
    for index, encoded in enumerate(own):
        longest = max(len(t.prompt) + max(map(len, t.answers)) - 1 for t in encoded.tails)
        fits = lengths + longest <= experiment.view.cfg.n_ctx
        others = np.flatnonzero((names != names[index]) & (labels != labels[index]) & fits)
        if not len(others):
            raise TomlensError(
                f"In {encoded.name}: no other conversation has other labels, so there is no donor "
                "to compare with. Add conversations."
            )
        distance = abs(lengths[others] - lengths[index])
        donors.append(int(rng.choice(others[distance == distance.min()])))
    return donors
