"""`localize`: run the stimuli through a model, and select each localizer's units.

This is the first step of `tomlens.localizers`. A *stimulus* is a text of some *condition*, such as
"false_belief" or "photograph". A *localizer* names target and control conditions, and selects the
units whose absolute value at the last token differs most between them, by a t-test. Its *mask* is
the units selected. Stimuli that tell the same *situation* count as one observation. The built-in
localizers are in `stimuli/suites.py`, `streaming.py` runs the model, and `selecting.py` selects.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr

from tomlens.edits.masks import SITES
from tomlens.engine.model.identity import identify
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.runners.jobs import Item
from tomlens.errors import TomlensError, as_list, check_choice
from tomlens.stories.items import indices_of
from tomlens.studies.localizers.arrays import Pairs, groups_by_condition, make_localizer
from tomlens.studies.localizers.folds import check_folds, validate
from tomlens.studies.localizers.responses import match_ids
from tomlens.studies.localizers.results import localization
from tomlens.studies.localizers.results.localization import Localization
from tomlens.studies.localizers.selecting import Rules, check_items, choose
from tomlens.studies.localizers.stimuli import suites
from tomlens.studies.localizers.stimuli.suites import CUE, Localizer, Stimulus
from tomlens.studies.localizers.streaming import Stream

LOCALIZERS = tuple(suites.LOCALIZERS)
# The name of the localizer on the user's own texts.
OWN = "own"
# Conditions whose lengths differ by more standard deviations than this get a warning.
MAX_LENGTH_DIFFERENCE = 0.5


@public_method(without=["metric"])
def localize(
    model: Model,
    target: Any = None,
    control: Any = None,
    *,
    localizers: str | Iterable[str] | Mapping[str, Pairs] | None = None,
    n: int = 100,
    paired: bool = False,
    groups: Any = None,
    conjunction: str | None = None,
    site: str = "resid_post",
    direction: str = "both",
    share: float = 0.01,
    alpha: float | None = 0.05,
    folds: int | None = None,
    regress_length: bool = False,
    exclude_massive: bool = False,
    cue: str = CUE,
    **options: Unpack[RunOptions],
) -> Localization:
    """Find the units that respond to mental states, by the 8 built-in localizers or your texts.

    Args:
        model: The model whose units are tested.
        target: Your own target texts: a list, or a dict of lists by condition. With `paired`, a
            dict from ids to texts. By default the built-in stimuli are used.
        control: Your own control texts, in the same form.
        localizers: Some of `LOCALIZERS`; or a dict from new names to lists of (target, control)
            conditions, each a conjunctive localizer: one whose units must pass on every pair.
        n: The number of built-in stimuli in each of their 14 conditions.
        paired: Match your texts by id, and use a paired test.
        groups: The situation of each of your texts, as in `select`. By default a statement has its
            own group, and copies of a text share one.
        conjunction: "strict" or "reference", as in `select`. By default the built-in conjunctions
            are strict, and your own conditions are pooled.
        site: "resid_post" for residual dimensions, "neuron" for MLP neurons, or "head".
        direction: "both", or "target" for only the units that respond more to the target.
        share: The most units to select, as a share of all.
        alpha: The false discovery rate that they must pass, or None for no such test.
        folds: Also cross-validate in so many folds, which keeps all responses in memory.
        regress_length: Take each unit's linear trend with length out of its responses.
        exclude_massive: Keep units with massive activations, which reach 100 times their layer's
            median, out of every mask.
        cue: Text that ends every prompt, so that all have the same last token.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        The selections. `result[name]` is that of one localizer, or of "own" for your texts.

    Examples:
        >>> planted = tomlens.planted.localizer_model()
        >>> found = tomlens.localizers.localize(planted.model, localizers="GB simple", n=20)
        >>> int(found["GB simple"].mask.sum()) == len(planted.units)
        True
    """
    check_choice("site", site, SITES)
    for name, flag in {"paired": paired, "exclude_massive": exclude_massive}.items():
        check_choice(name, flag, (False, True))
    if not isinstance(cue, str):
        raise TomlensError(f"cue is {cue!r}. Give text, which may be empty.")
    rules = Rules(share, alpha, direction, conjunction or "strict", regress_length)
    experiment = Experiment(model, **options)
    if target is None and control is None:
        if paired or groups is not None:
            raise TomlensError("paired and groups are for your own texts. The built-in have both.")
        stimuli, known = suites.stimuli(n, experiment.seed), dict(suites.LOCALIZERS)
    else:
        ours = _own_stimuli("target", target, paired)
        theirs = _own_stimuli("control", control, paired)
        counts = [Counter(s.condition for s in side) for side in (ours, theirs)]
        named = {name: iter(own) for name, own in groups_by_condition(groups, counts).items()}
        stimuli = ours + theirs
        if named:
            stimuli = [one._replace(group=next(named[one.condition])) for one in stimuli]
        known = {OWN: make_localizer(list(counts[0]), list(counts[1]), paired, conjunction, None)}
    chosen = _chosen(localizers, known)
    pairs = list(dict.fromkeys(pair for found in chosen.values() for pair in found.matched))
    arranged = _arrange(stimuli, chosen, pairs)
    situations = {name: np.array(list(map(_situation, found))) for name, found in arranged.items()}
    if folds is not None:
        check_folds(folds, {name: len(set(found)) for name, found in situations.items()})
    stream = Stream(experiment, site, keep=folds is not None)
    rules.max_units(int(np.prod(stream.shape)))  # refuses a share of no units before any pass
    items = {name: _encode(experiment, found, cue) for name, found in arranged.items()}

    stream.run(items, situations, pairs)
    excluded = stream.massive if exclude_massive else None
    selected = [
        choose(one, stream.moments_of, stream.shape, rules, excluded) for one in chosen.values()
    ]
    stimuli = [stimulus for found in arranged.values() for stimulus in found]
    data = xr.concat(selected, "localizer").assign(
        massive=(("layer", "unit"), stream.massive),
        tokens=("text", [len(item.prompt) for found in items.values() for item in found]),
    )
    data = data.assign_coords(localizer=list(chosen), group=("text", [s.id for s in stimuli]))
    if folds is not None:
        kept = stream.kept
        rows = [
            validate(found, kept, stream.shape, rules, folds, experiment.seed, excluded)
            for found in chosen.values()
        ]
        data = data.assign({name: ("localizer", [row[name] for row in rows]) for name in rows[0]})
    arguments = localization.LocalizationArguments(
        **rules.described(),
        site=site,
        exclude_massive=exclude_massive,
        cue=cue,
        folds=folds and int(folds),
    )
    record: localization.LocalizationRecord = {
        **experiment.record(stimuli, arguments, _confounds(chosen, items, rules)),
        "localizers": {n: [one.test, list(map(list, one.pairs))] for n, one in chosen.items()},
        "fitted_on": identify(experiment.view),
    }
    return Localization(data, stimuli, record).issue_warnings()


def _own_stimuli(side: str, given: Any, paired: bool) -> list[Stimulus]:
    """Check the user's texts for one side, "target" or "control", and make stimuli of them."""
    is_by_id = isinstance(given, Mapping) and all(isinstance(text, str) for text in given.values())
    if paired and not is_by_id:
        raise TomlensError(f"With paired=True, {side} must be a dict from ids to texts.")
    conditions = given if isinstance(given, Mapping) and not is_by_id else {side: given}
    made = []
    for condition, texts in conditions.items():
        if hasattr(texts, "columns"):
            raise TomlensError(f"{condition!r} is a table. Give its column of texts.")
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            raise TomlensError(f"{condition!r} must be a list of texts, not {texts!r}.")
        listed = list(texts.items() if isinstance(texts, Mapping) else enumerate(texts))
        check_items({condition: len(listed)})
        for key, text in listed:
            group = getattr(text, "group", None)
            text, reply = getattr(text, "text", text), getattr(text, "reply", "")
            if not isinstance(text, str) or not text.strip():
                raise TomlensError(f"Item {key!r} of {condition!r} is {text!r}. Give it some text.")
            situation = None if group is None else str(group)
            made.append(Stimulus(str(condition), str(key), text, reply, situation))
    return made


def _chosen(given: Any, known: Mapping[str, Localizer]) -> dict[str, Localizer]:
    """The localizers that the argument `localizers` names, or defines from known conditions."""
    if isinstance(given, Mapping) and given:
        every = Localizer([pair for found in known.values() for pair in found.pairs], "")
        sides = every.targets, every.controls
        return {str(name): make_localizer(*sides, False, "strict", p) for name, p in given.items()}
    names = list(known) if given is None else as_list(given)
    for name in names or [None]:
        check_choice("localizer", name, known)
    return {name: known[name] for name in names}


def _situation(stimulus: Stimulus) -> str:
    """The situation that a stimulus tells: its group, or else its text."""
    return stimulus.text + stimulus.reply if stimulus.group is None else stimulus.group


def _arrange(
    stimuli: Sequence[Stimulus], chosen: Mapping[str, Localizer], pairs: Sequence[tuple[str, str]]
) -> dict[str, list[Stimulus]]:
    """Sort the stimuli that are needed by condition, in the order that `Stream.run` expects."""
    used = {condition for found in chosen.values() for pair in found.pairs for condition in pair}
    found = defaultdict(list)
    for stimulus in stimuli:
        if stimulus.condition in used:
            found[stimulus.condition].append(stimulus)
    for name, listed in found.items():
        places = indices_of(map(_situation, listed))
        check_items({name: len(places)})
        found[name] = [listed[place] for own in places.values() for place in own]
    for target, control in pairs:
        rows = match_ids(*([s.id for s in found[name]] for name in (target, control)))
        found[control] = [found[control][row] for row in rows]
    return found


def _encode(experiment: Experiment, stimuli: Sequence[Stimulus], cue: str) -> list[Item]:
    """Tokenize stimuli. In a chat, the reply and the cue begin the assistant's turn."""
    items = []
    for stimulus in stimuli:
        joint = "\n" if stimulus.reply and not experiment.encoder.format.chat else ""
        name = f"item {stimulus.id} of {stimulus.condition!r}"
        prompt = experiment.encoder.lone(stimulus.text, name, reply=joint + stimulus.reply + cue)
        items.append(experiment.place([prompt])[0].clean.item)
    return items


def _confounds(
    chosen: Mapping[str, Localizer], items: Mapping[str, Sequence[Item]], rules: Rules
) -> list[str]:
    """Warnings on the localizers whose conditions differ in length or in their last token."""
    unmatched, endings = {}, []
    for name, found in chosen.items():
        compared = [([target], [control]) for target, control in found.pairs]
        for sides in compared if found.test == "conjunctive" else [(found.targets, found.controls)]:
            x, y = ([item.prompt for c in side for item in items[c]] for side in sides)
            a, b = (np.array(list(map(len, prompts))) for prompts in (x, y))
            spread = np.sqrt((a.var(ddof=1) + b.var(ddof=1)) / 2)
            if abs(a.mean() - b.mean()) > MAX_LENGTH_DIFFERENCE * spread:
                unmatched[name] = f"{name} ({a.mean():.0f} against {b.mean():.0f} tokens)"
            ours, theirs = (Counter(prompt[-1] for prompt in prompts) for prompts in (x, y))
            if any(ours[token] * len(y) != theirs[token] * len(x) for token in ours | theirs):
                endings.append(name)
    notes = []
    if unmatched:
        remedy = "Match them, or use regress_length=True."
        if rules.regress_length:
            remedy = "Only its linear trend is taken out."
        notes.append(
            f"Units may code length, which differs in {', '.join(unmatched.values())}. {remedy}"
        )
    if endings:
        notes.append(
            f"Units may code the last token, which differs between the conditions of "
            f"{', '.join(dict.fromkeys(endings))}. End all prompts with one cue."
        )
    return notes
