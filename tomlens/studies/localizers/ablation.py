"""`study`: score theory of mind, pragmatics and language, intact and with units ablated.

This is the second step of `tomlens.localizers`. In the first, each *localizer* selected the units,
such as residual dimensions, that tell texts on mental states from control texts. A *mask* ablates a
set of units. Each selection is compared with control masks of its size: the least selective units,
and random ones. A *setting* is one mask, or the intact model. Test *sets* belong to three
*domains*: theory of mind (ToM), pragmatics and general language. A *contrast* is a difference in
accuracy between settings (`results/contrasts.py`).
"""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np
import xarray as xr

from tomlens.edits.base import Edits
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, check_choice, check_count, check_number
from tomlens.methods.evaluation.perplexity import PerplexityScorer
from tomlens.results.statistics import share
from tomlens.stories.generate import generators
from tomlens.stories.neutral import NEUTRAL_TEXTS
from tomlens.stories.pair import Pair
from tomlens.studies.localizers.results.ablation_study import (
    AblationArguments,
    AblationRecord,
    AblationStudy,
)
from tomlens.studies.localizers.results.contrasts import DOMAINS, KINDS
from tomlens.studies.localizers.results.localization import Localization
from tomlens.studies.localizers.results.selection import Selection
from tomlens.studies.localizers.scoring import MEASURES, ScoredSet
from tomlens.studies.localizers.stimuli import tasks

_Setting = tuple[str, str, int]  # localizer, kind of mask, draw


def default_sets(n: int = 32, seed: int = 0) -> dict[str, dict[str, list[Any]]]:
    """Make the model-written test sets that `study` uses by default.

    Args:
        n: The number of pairs in each of three belief tasks. Grammar has 3n questions, up to 176,
            and pragmatics always has 72.
        seed: The seed of the items.

    Returns:
        For each of the domains "tom", "pragmatics" and "language", its sets by name.

    Examples:
        >>> list(tomlens.localizers.default_sets(n=4)["pragmatics"])
        ['irony', 'implicature', 'indirect_requests']
    """
    beliefs = (generators.false_belief, generators.belief_vs_reality, generators.whose_belief)
    return {
        "tom": {task.__name__: task(n, seed) for task in beliefs},
        "pragmatics": dict(tasks.pragmatics(seed)),
        "language": {"grammar": tasks.grammar(min(3 * n, tasks.MAX_GRAMMAR), seed)},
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
    """Test whether ablating selected units hurts ToM and pragmatics more than ablating others.

    A set on which the intact model is not shown to beat chance gives no contrast.

    Args:
        model: The model to ablate.
        masks: The result of `localize`, a selection, or a dict of selections. With none, only the
            intact model is scored.
        tom: The theory-of-mind items: questions, pairs or a benchmark, or a dict of those by name.
            By default those of `default_sets`.
        pragmatics: The pragmatic items, in the same forms.
        language: The items on general language, in the same forms.
        n_random: The number of random masks for each localizer, beside its least-selective one.
        to: Set ablated units to "zero", or to their "mean" on neutral text.
        margin: A loss whose interval lies under this, in logits of accuracy, counts as none.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        The accuracies, the planned `.contrasts` and a `.verdict`.

    Examples:
        >>> planted = tomlens.planted.localizer_model()
        >>> found = tomlens.localizers.localize(planted.model, localizers="LB simple", n=20)
        >>> study = tomlens.localizers.study(planted.model, found, **planted.sets, n_random=0)
        >>> study.contrasts["P1.1"].value > 0  # theory of mind suffers
        True
    """
    check_count("n_random", n_random, minimum=0)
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
            parts.append(_as_dataset(found, domain, scored))
    losses = [reading.read([masking]) for masking in settings.values()]

    data = xr.concat(parts, "item").assign(
        loss=("setting", [float(found["loss"].sum() / found["tokens"].sum()) for found in losses])
    )
    labelled = zip(("localizer", "kind", "draw"), zip(*settings, strict=True), strict=True)
    data = data.assign_coords({name: ("setting", list(values)) for name, values in labelled})
    items = [item for _, scored in sets for item in scored.items]
    notes = [note for found in selections.values() for note in found.record.get("notes", [])]
    notes = masks.warnings() if isinstance(masks, Localization) else notes
    arguments = AblationArguments(n_random=int(n_random), to=to, margin=float(margin))
    traits = experiment.view.traits()
    record = AblationRecord(
        **experiment.record(items, arguments, notes),
        units={name: int(selection.mask.sum()) for name, selection in selections.items()},
        parameters=traits["parameters"],
        family=traits["family"],
        instruct=traits["instruct"],
    )
    return AblationStudy(data, items, record).issue_warnings()


def _as_dataset(found: np.ndarray, domain: str, scored: ScoredSet) -> xr.Dataset:
    """Label one set's scores, which are over item, setting and measure."""
    labels: dict[str, Any] = {"domain": domain, "set": scored.name}
    labels |= {"chance": scored.chance, "format": scored.format}
    coords = {name: ("item", [value] * len(found)) for name, value in labels.items()}
    variables = {name: (("item", "setting"), found[..., n]) for n, name in enumerate(MEASURES)}
    return xr.Dataset(variables, coords | {"group": ("item", scored.groups)})


def prepare_sets(experiment: Experiment, **given: Any) -> list[tuple[str, ScoredSet]]:
    """Check and tokenize each domain's sets, or its defaults. Return each with its domain."""
    defaults, sets = default_sets(seed=experiment.seed), {}
    for domain in DOMAINS:
        own = given.get(domain)
        for name, items in _named(domain, defaults[domain] if own is None else own).items():
            if name in sets:
                raise TomlensError(f"Two sets are named {name!r}. Rename one, in a dict.")
            sets[name] = domain, ScoredSet(experiment, name, items)
    return list(sets.values())


def _selections(masks: Any) -> dict[str, Selection]:
    """The argument `masks`, as selections by name."""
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
) -> dict[_Setting, Edits]:
    """The edits to score under: none, and then each selection with units, and its controls."""
    intact, selected, least, random = KINDS
    settings: dict[_Setting, Edits] = {("", intact, 0): Edits()}
    for number, (name, selection) in enumerate(selections.items()):
        if selection.mask.any():
            masks = {(selected, 0): selection, (least, 0): selection.least_selective()}
            first = seed + number * n_random
            masks |= {(random, draw): selection.random(first + draw) for draw in range(n_random)}
            for (kind, draw), mask in masks.items():
                settings[name, kind, draw] = mask.to_mean(NEUTRAL_TEXTS) if to == "mean" else mask
    return settings


def _named(domain: str, given: Any) -> Mapping[str, Any]:
    """The argument for one domain, as sets by name."""
    if isinstance(given, str):
        raise TomlensError(f"{domain} is a name. Give items, as from read_benchmark({given!r}).")
    if not isinstance(given, Mapping):
        return {str(getattr(given, "name", domain)).lower().replace("-", ""): given}
    if not given or not all(isinstance(name, str) for name in given):
        raise TomlensError(f"{domain} must be items, or a dict from names to items.")
    return given


def _check_apart(sets: Iterable[ScoredSet], selections: Iterable[Selection]) -> None:
    """Refuse test items that are among the stimuli on which the units were selected."""
    known = (one.data["text"] for one in selections if "text" in one.data.coords)
    stimuli = {text for texts in known for text in texts.values.tolist()}
    joined = "\0".join(stimuli)
    for scored in sets:
        for index, item in enumerate(scored.items):
            if isinstance(item, Pair):
                texts = str(item.clean), str(item.corrupt)
            else:
                texts = str(item.story), f"{item.story} {item.stem}"
            # A short text may be part of a stimulus by chance, so it must match one whole.
            if any(text in (joined if len(text) > 30 else stimuli) for text in texts):
                raise TomlensError(
                    f"Item {index} of the set {scored.name!r} is among the stimuli that chose the "
                    "units, which would flatter them. Test on other items."
                )
