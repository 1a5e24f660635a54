"""`trace`: how well a frozen decoder reads mental states from each layer of the encoder."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from tomlens.edits.base import GivenEdits
from tomlens.edits.sites import layer_axis
from tomlens.engine.model.identity import identify
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.text.placeholders import Script
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, check_choice
from tomlens.results.statistics import best_options
from tomlens.stories.dialogues.dialogue import NON_MENTAL, Dialogue, check_dialogues
from tomlens.stories.items import group_labels
from tomlens.stories.replies import INVALID
from tomlens.studies.costom.results.trace import CONDITIONS, Trace, traced
from tomlens.studies.costom.transfer import Route, StateTransfer, scripts, tail


def trace(
    model: Model,
    dialogues: Iterable[Dialogue],
    *,
    layers: int | Iterable[int] | None = None,
    site: str = "resid_post",
    into_layer: int = 0,
    edits: GivenEdits = None,
    format: Format | None = None,
    engine: str = "auto",
    seed: int = 0,
    progress: bool = True,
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
    experiment = Experiment(
        model, format=format, engine=engine, progress=progress, seed=seed, edits=edits
    )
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
    chosen = np.full(shape, INVALID, np.int8)
    with experiment.bar("trace", len(listed), " dialogues") as bar:
        for index, script in enumerate(own):
            (plain,) = transfer.score(script, [transfer.plain(script)], is_plain=True)
            (empty,) = transfer.score(script, [transfer.slotted(script, None)], is_plain=False)
            chosen[index, :, 2:, : len(plain)] = best_options(plain), best_options(empty)

            # Its slots are read once, for its own questions and for those it is the donor to.
            askers = [(index, 0), *((n, 1) for n, donor in enumerate(donors) if donor == index)]
            tails = list(dict.fromkeys(item for n, _ in askers for item in own[n].tails))
            shared = replace(script, tails=tails)
            readings = [transfer.slotted(shared, one) for one in transfer.states(script, layers)]
            found = np.array(
                [best_options(s) for s in transfer.score(script, readings, is_plain=False)]
            )
            for n, condition in askers:
                places = [tails.index(item) for item in own[n].tails]
                chosen[n, :, condition, : len(places)] = found[:, places]
            bar.update()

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
    record = experiment.record(listed, layers=layers, site=site, into=int(into_layer))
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
