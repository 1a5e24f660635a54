"""`study`: theory of mind, pragmatics and language, intact and under each mask."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from tomlens.engine.adapter import Model
from tomlens.engine.experiment import Experiment
from tomlens.engine.prompt_format import Format
from tomlens.errors import TomlensError, check_choice, check_count, check_number
from tomlens.evaluation.perplexity import Reading
from tomlens.localizers.scoring import MEASURES, ScoredSet
from tomlens.results.ablation_study import AblationStudy
from tomlens.results.contrasts import DOMAINS, INTACT, LEAST, RANDOM, SELECTED
from tomlens.results.edits import Edits
from tomlens.results.localization import Localization
from tomlens.results.masks import Selection
from tomlens.results.statistics import share
from tomlens.stories import generators
from tomlens.stories.localizing import tasks
from tomlens.stories.neutral import NEUTRAL_TEXTS

Setting = tuple[str, str, int]  # localizer, kind of mask, draw


def default_sets(n: int = 32, seed: int = 0) -> dict[str, dict[str, list[Any]]]:
    """By domain and name: n pairs of three belief tasks, 72 pragmatic questions, 3n of grammar."""
    beliefs = (generators.false_belief, generators.belief_vs_reality, generators.whose_belief)
    return {
        "tom": {task.__name__: task(n, seed) for task in beliefs},
        "pragmatics": dict(tasks.pragmatics(seed)),
        "language": {"grammar": tasks.grammar(min(3 * n, 176), seed)},
    }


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
    format: Format | None = None,
    engine: str = "auto",
    seed: int = 0,
    progress: bool = True,
) -> AblationStudy:
    """Does removing the selected units hurt ToM and pragmatics more than removing others?

    Args:
        masks: The result of `localize`, or selections. With none, the intact model is scored.
        tom, pragmatics, language: Questions, pairs or a benchmark, or a dict of those by name; by
            default `default_sets`. A set that the intact model only guesses at gives no contrast.
        n_random: Random masks for each localizer, beside its least-selective one.
        to: "zero", or "mean" for each unit's mean on neutral text.
        margin: In logits of accuracy: a loss whose interval lies under it counts as none.
    """
    check_count("n_random", n_random, least=0)
    check_choice("value of to", to, ("zero", "mean"))
    check_number("margin", margin)
    experiment = Experiment(model, format=format, engine=engine, progress=progress, seed=seed)
    selections = _selections(masks)
    settings = _settings(selections, n_random, to, experiment.seed)
    for edits in [*selections.values(), *settings.values()]:
        experiment.binder.check(edits)
    given, defaults = (
        dict(zip(DOMAINS, (tom, pragmatics, language), strict=True)),
        default_sets(seed=seed),
    )
    sets = [
        (domain, ScoredSet(experiment, name, items))
        for domain in DOMAINS
        for name, items in _named(
            domain, defaults[domain] if given[domain] is None else given[domain]
        ).items()
    ]
    _check_apart([scored for _, scored in sets], masks)
    reading = Reading(experiment, NEUTRAL_TEXTS)

    parts = []
    with experiment.bar("study", len(sets) * len(settings), " runs") as bar:
        for domain, scored in sets:
            found = np.full((len(scored.items), len(settings), len(MEASURES)), np.nan)
            for column, edits in enumerate(settings.values()):
                if not column or share(found[:, 0, 0], np.array(scored.groups)).low > scored.chance:
                    found[:, column] = scored.score(edits)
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
    losses = [reading.read([edits]) for edits in settings.values()]

    data = xr.concat(parts, "item").assign(
        loss=("setting", [float(found["loss"].sum() / found["tokens"].sum()) for found in losses])
    )
    labelled = zip(("localizer", "kind", "draw"), zip(*settings, strict=True), strict=True)
    data = data.assign_coords({name: ("setting", list(values)) for name, values in labelled})
    items = [item for _, scored in sets for item in scored.items]
    record = experiment.record(items, n_random=int(n_random), to=to, margin=float(margin))
    record["units"] = {name: int(selection.mask.sum()) for name, selection in selections.items()}
    record["notes"] = list(masks._cautions()) if isinstance(masks, Localization) else []
    return AblationStudy(data, items, record | experiment.adapter.traits())._warned()


def _selections(masks: Any) -> dict[str, Selection]:
    if isinstance(masks, Localization):
        return masks.selections
    named = {masks.record["name"]: masks} if isinstance(masks, Selection) else masks or {}
    if not isinstance(named, Mapping) or not all(isinstance(s, Selection) for s in named.values()):
        raise TomlensError(
            "masks must be the result of localize or select, or a dict of selections."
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
    if not isinstance(given, Mapping):
        return {str(getattr(given, "name", domain)).lower().replace("-", ""): given}
    if not given or not all(isinstance(name, str) for name in given):
        raise TomlensError(f"{domain} must be items, or a dict from names to items.")
    return given


def _check_apart(sets: Iterable[ScoredSet], masks: Any) -> None:
    stimuli = "\0".join(s.text for s in masks.stimuli) if isinstance(masks, Localization) else ""
    names = set()
    for scored in sets:
        if scored.name in names:
            raise TomlensError(f"Two sets are named {scored.name!r}. Rename one, in a dict.")
        names.add(scored.name)
        for index, item in enumerate(scored.items):
            text = getattr(item, "story", None) or getattr(item, "clean", "")
            if len(text) > 30 and text in stimuli:
                raise TomlensError(
                    f"Item {index} of the set {scored.name!r} is among the stimuli that chose the "
                    "units, which would flatter them. Test on other items."
                )
