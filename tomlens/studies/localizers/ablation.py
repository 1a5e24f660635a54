"""`study`: theory of mind, pragmatics and language, intact and under each mask."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np
import xarray as xr

from tomlens.edits.base import Edits
from tomlens.edits.masks import Selection
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, check_choice, check_count, check_number
from tomlens.methods.evaluation.perplexity import PerplexityScorer
from tomlens.results.statistics import share
from tomlens.stories.generate import generators
from tomlens.stories.neutral import NEUTRAL_TEXTS
from tomlens.stories.pair import Pair
from tomlens.studies.localizers.results.ablation_study import AblationStudy
from tomlens.studies.localizers.results.contrasts import DOMAINS, INTACT, LEAST, RANDOM, SELECTED
from tomlens.studies.localizers.results.localization import Localization
from tomlens.studies.localizers.scoring import MEASURES, ScoredSet
from tomlens.studies.localizers.stimuli import tasks

Setting = tuple[str, str, int]  # localizer, kind of mask, draw


def default_sets(n: int = 32, seed: int = 0) -> dict[str, dict[str, list[Any]]]:
    """By domain and name: n pairs of three belief tasks, 72 pragmatic questions, 3n of grammar."""
    beliefs = (generators.false_belief, generators.belief_vs_reality, generators.whose_belief)
    return {
        "tom": {task.__name__: task(n, seed) for task in beliefs},
        "pragmatics": dict(tasks.pragmatics(seed)),
        "language": {"grammar": tasks.grammar(min(3 * n, 176), seed)},
    }


@public_method(without=["metric"])
def study(
    model: Model,
    masks: Localization | Selection | Mapping[str, Selection] | None = None,
    *,
    tom: Any = None,
    pragmatics: Any = None,
    language: Any = None,
    n_random: int = 10,
    to: str = "zero",
    margin: float = 0.1,
    **options: Unpack[RunOptions],
) -> AblationStudy:
    """Does removing the selected units hurt ToM and pragmatics more than removing others?

    Args:
        masks: The result of `localize`, or selections. With none, the intact model is scored.
        tom: Questions, pairs or a benchmark, or a dict of those by name; by default `default_sets`.
            So are `pragmatics` and `language`. A set that the intact model only guesses at gives
            no contrast.
        n_random: Random masks for each localizer, beside its least-selective one.
        to: "zero", or "mean" for each unit's mean on neutral text.
        margin: In logits of accuracy: a loss whose interval lies under it counts as none.
    """
    check_count("n_random", n_random, least=0)
    check_choice("value of to", to, ("zero", "mean"))
    check_number("margin", margin)
    if margin <= 0:
        raise TomlensError(f"margin is {margin}. Give a number above 0.")
    experiment = Experiment(model, **options)
    selections = _selections(masks)
    settings = _settings(selections, n_random, to, experiment.seed)
    for masking in [*selections.values(), *settings.values()]:
        experiment.binder.check(masking)
    sets = prepare_sets(experiment, tom=tom, pragmatics=pragmatics, language=language)
    _check_apart([scored for _, scored in sets], selections.values())
    reading = PerplexityScorer(experiment, NEUTRAL_TEXTS)

    parts = []
    with experiment.loop.bar("study", len(sets) * len(settings), "runs") as bar:
        for domain, scored in sets:
            found = np.full((len(scored.items), len(settings), len(MEASURES)), np.nan)
            intact, *masked = settings.values()
            found[:, 0] = scored.score(intact)
            bar.update()
            beats_chance = share(found[:, 0, 0], np.array(scored.groups)).low > scored.chance
            for column, masking in enumerate(masked, start=1):
                if beats_chance:
                    found[:, column] = scored.score(masking)
                bar.update()
            labels = {
                "domain": domain,
                "set": scored.name,
                "chance": scored.chance,
                "format": scored.format,
            }
            coords = {name: ("item", [value] * len(found)) for name, value in labels.items()}
            variables = {
                name: (("item", "setting"), found[..., n]) for n, name in enumerate(MEASURES)
            }
            parts.append(xr.Dataset(variables, coords | {"group": ("item", scored.groups)}))
    losses = [reading.read([masking]) for masking in settings.values()]

    data = xr.concat(parts, "item").assign(
        loss=("setting", [float(found["loss"].sum() / found["tokens"].sum()) for found in losses])
    )
    labelled = zip(("localizer", "kind", "draw"), zip(*settings, strict=True), strict=True)
    data = data.assign_coords({name: ("setting", list(values)) for name, values in labelled})
    items = [item for _, scored in sets for item in scored.items]
    record = experiment.record(
        items, {"n_random": int(n_random), "to": to, "margin": float(margin)}
    )
    record["units"] = {name: int(selection.mask.sum()) for name, selection in selections.items()}
    notes = [note for found in selections.values() for note in found.record.get("notes", [])]
    record["notes"] = masks.warnings() if isinstance(masks, Localization) else notes
    return AblationStudy(data, items, record | experiment.view.traits()).issue_warnings()


def prepare_sets(experiment: Experiment, **given: Any) -> list[tuple[str, ScoredSet]]:
    """Each set with its domain, checked and tokenized."""
    defaults, sets = default_sets(seed=experiment.seed), {}
    for domain in DOMAINS:
        own = given.get(domain)
        for name, items in _named(domain, defaults[domain] if own is None else own).items():
            if name in sets:
                raise TomlensError(f"Two sets are named {name!r}. Rename one, in a dict.")
            sets[name] = domain, ScoredSet(experiment, name, items)
    return list(sets.values())


def _selections(masks: Any) -> dict[str, Selection]:
    if isinstance(masks, Localization):
        return masks.selections
    named = {} if masks is None else masks
    named = {masks.record["name"]: masks} if isinstance(masks, Selection) else named
    if not isinstance(named, Mapping) or not all(isinstance(s, Selection) for s in named.values()):
        raise TomlensError(
            "masks must be the result of localize or select, or a dict of selections. Only they "
            "have the statistics for control masks."
        )
    return {str(name): selection for name, selection in named.items()}


def _settings(
    selections: Mapping[str, Selection], n_random: int, to: str, seed: int
) -> dict[Setting, Edits]:
    settings: dict[Setting, Edits] = {("", INTACT, 0): Edits()}
    for number, (name, selection) in enumerate(selections.items()):
        if selection.mask.any():
            masks = {(SELECTED, 0): selection, (LEAST, 0): selection.least_selective()}
            first = seed + number * n_random
            masks |= {(RANDOM, draw): selection.random(first + draw) for draw in range(n_random)}
            for (kind, draw), mask in masks.items():
                settings[name, kind, draw] = mask.to_mean(NEUTRAL_TEXTS) if to == "mean" else mask
    return settings


def _named(domain: str, given: Any) -> Mapping[str, Any]:
    if isinstance(given, str):
        raise TomlensError(f"{domain} is a name. Give items, as from read_benchmark({given!r}).")
    if not isinstance(given, Mapping):
        return {str(getattr(given, "name", domain)).lower().replace("-", ""): given}
    if not given or not all(isinstance(name, str) for name in given):
        raise TomlensError(f"{domain} must be items, or a dict from names to items.")
    return given


def _check_apart(sets: Iterable[ScoredSet], selections: Iterable[Selection]) -> None:
    stimuli = {text for selection in selections for text in selection._texts}
    joined = "\0".join(stimuli)
    for scored in sets:
        for index, item in enumerate(scored.items):
            is_pair = isinstance(item, Pair)
            texts = (
                (item.clean, item.corrupt) if is_pair else (item.story, f"{item.story} {item.stem}")
            )
            # A short story may be part of another by chance.
            if any(text in (joined if len(text) > 30 else stimuli) for text in texts):
                raise TomlensError(
                    f"Item {index} of the set {scored.name!r} is among the stimuli that chose the "
                    "units, which would flatter them. Test on other items."
                )
