"""`localize`: run the stimuli, and select each localizer's units."""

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
from tomlens.stories.items import places_of
from tomlens.studies.localizers.arrays import Pairs, by_condition, make_localizer
from tomlens.studies.localizers.responses import check_folds, match_ids, paired_in, validate
from tomlens.studies.localizers.results.localization import Localization
from tomlens.studies.localizers.selecting import Rules, check_items, choose
from tomlens.studies.localizers.stimuli import suites
from tomlens.studies.localizers.stimuli.suites import CUE, Localizer, Stimulus
from tomlens.studies.localizers.streaming import Stream

LOCALIZERS = tuple(suites.LOCALIZERS)
OWN = "own"
# A standardised difference in length above this is a confound.
UNMATCHED = 0.5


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
    """The units that respond to mental states, by the 8 built-in localizers or by your own texts.

    Args:
        target: Like `control`, a list of texts, or a dict of those by condition. With `paired`, a
            dict from ids to texts. By default `n` built-in stimuli in each of 14 conditions.
        groups: The situation of each of your texts, as in `select`. By default a statement's own
            group, and copies of a text share one.
        localizers: Some of `LOCALIZERS`; or a dict from new names to lists of (target, control)
            conditions, each a conjunctive localizer.
        site: "resid_post" for residual dimensions, "neuron" for MLP neurons, or "head".
        folds: Also cross-validate, which keeps all responses in memory.
        regress_length: Take each unit's linear trend with length out of its responses.
        exclude_massive: Keep units with massive activations out of every mask.
        cue: Ends every prompt, so that all have one last token. The rest are `select`'s.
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
        ours, theirs = _own("target", target, paired), _own("control", control, paired)
        counts = [Counter(s.condition for s in side) for side in (ours, theirs)]
        named = {name: iter(own) for name, own in by_condition(groups, counts).items()}
        sides = list(map(list, counts))
        stimuli, known = (
            [s._replace(group=next(named[s.condition])) if named else s for s in ours + theirs],
            {OWN: make_localizer(sides[0], sides[1], paired, conjunction, None)},
        )
    chosen = _chosen(localizers, known)
    pairs = list(dict.fromkeys(pair for found in chosen.values() for pair in paired_in(found)))
    arranged = _arrange(stimuli, chosen, pairs)
    situations = {name: np.array(list(map(_situation, found))) for name, found in arranged.items()}
    if folds is not None:
        check_folds(folds, {name: len(set(found)) for name, found in situations.items()})
    stream = Stream(experiment, site, keep=folds is not None)
    rules.most(int(np.prod(stream.shape)))
    items = {name: _encode(experiment, found, cue) for name, found in arranged.items()}

    stream.run(items, situations, pairs)
    barred = stream.massive if exclude_massive else None
    selected = [
        choose(found, stream.gathered, stream.shape, rules, barred) for found in chosen.values()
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
            validate(found, kept, stream.shape, rules, folds, experiment.seed, barred)
            for found in chosen.values()
        ]
        data = data.assign({name: ("localizer", [row[name] for row in rows]) for name in rows[0]})
    arguments = rules.described() | {"site": site, "exclude_massive": exclude_massive, "cue": cue}
    record = experiment.record(stimuli, {**arguments, "folds": folds and int(folds)})
    record["localizers"] = {
        name: [found.test, list(map(list, found.pairs))] for name, found in chosen.items()
    }
    record |= {"fitted_on": identify(experiment.view), "notes": _confounds(chosen, items, rules)}
    return Localization(data, stimuli, record).issue_warnings()


def _own(side: str, given: Any, paired: bool) -> list[Stimulus]:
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
            made.append(
                Stimulus(
                    str(condition), str(key), text, reply, None if group is None else str(group)
                )
            )
    return made


def _chosen(given: Any, known: Mapping[str, Localizer]) -> dict[str, Localizer]:
    if isinstance(given, Mapping) and given:
        targets, controls = (
            list(dict.fromkeys(c for found in known.values() for c in getattr(found, side)))
            for side in ("targets", "controls")
        )
        return {
            str(n): make_localizer(targets, controls, False, "strict", p) for n, p in given.items()
        }
    names = list(known) if given is None else as_list(given)
    for name in names or [None]:
        check_choice("localizer", name, known)
    return {name: known[name] for name in names}


def _situation(stimulus: Stimulus) -> str:
    return stimulus.text + stimulus.reply if stimulus.group is None else stimulus.group


def _arrange(
    stimuli: Sequence[Stimulus], chosen: Mapping[str, Localizer], pairs: Sequence[tuple[str, str]]
) -> dict[str, list[Stimulus]]:
    """By condition, with each situation's items together, and partners in one order."""
    used = {condition for found in chosen.values() for pair in found.pairs for condition in pair}
    found = defaultdict(list)
    for stimulus in stimuli:
        if stimulus.condition in used:
            found[stimulus.condition].append(stimulus)
    for name, listed in found.items():
        places = places_of(map(_situation, listed))
        check_items({name: len(places)})
        found[name] = [listed[place] for own in places.values() for place in own]
    for target, control in pairs:
        rows = match_ids(*([s.id for s in found[name]] for name in (target, control)))
        found[control] = [found[control][row] for row in rows]
    return found


def _encode(experiment: Experiment, stimuli: Sequence[Stimulus], cue: str) -> list[Item]:
    """In a chat, the reply and the cue begin the assistant's turn."""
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
    unmatched, endings = {}, []
    for name, found in chosen.items():
        is_pooled = found.test != "conjunctive"
        for sides in (
            [(found.targets, found.controls)] if is_pooled else [([t], [c]) for t, c in found.pairs]
        ):
            x, y = ([item.prompt for c in side for item in items[c]] for side in sides)
            a, b = (np.array(list(map(len, prompts))) for prompts in (x, y))
            spread = np.sqrt((a.var(ddof=1) + b.var(ddof=1)) / 2)
            if abs(a.mean() - b.mean()) > UNMATCHED * spread:
                unmatched[name] = f"{name} ({a.mean():.0f} against {b.mean():.0f} tokens)"
            ours, theirs = (Counter(prompt[-1] for prompt in prompts) for prompts in (x, y))
            if any(ours[token] * len(y) != theirs[token] * len(x) for token in ours | theirs):
                endings.append(name)
    notes = []
    if unmatched:
        remedy = (
            "Only its linear trend is taken out."
            if rules.regress_length
            else "Match them, or use regress_length=True."
        )
        notes.append(
            f"Units may code length, which differs in {', '.join(unmatched.values())}. {remedy}"
        )
    if endings:
        notes.append(
            f"Units may code the last token, which differs between the conditions of "
            f"{', '.join(dict.fromkeys(endings))}. End all prompts with one cue."
        )
    return notes
