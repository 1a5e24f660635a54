"""`evaluate_robustness`: accuracy and top heads under each variation of the stories.

A *variation* is a change that should not matter to the task: other names or places, another order
of mention, an irrelevant sentence, or other wording. An *item* is a pair of a clean and a corrupt
prompt, or a multiple-choice question. Each varied set goes through `evaluate`, or through `patch`
if the *top heads*, those whose patching has the largest effect, are to be compared too.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

import numpy as np
import xarray as xr

from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, as_list, check_count, naming, quietly
from tomlens.methods.evaluation.evaluate import evaluate
from tomlens.methods.patching.patch import patch
from tomlens.methods.robustness.result import ORIGINAL, Robustness, RobustnessArguments
from tomlens.stories.generate.variations import VARIATIONS, try_vary
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair
from tomlens.stories.question import Question
from tomlens.stories.views import check_stimuli


@public_method(without=["metric"])
def evaluate_robustness(
    model: Model,
    items: Iterable[Pair] | Iterable[Question],
    variations: str | Iterable[str] = VARIATIONS,
    *,
    k: int | None = None,
    names: Iterable[str] | None = None,
    method: str = "likelihood",
    **options: Unpack[RunOptions],
) -> Robustness:
    """Measure how much of a model's accuracy holds when the stories are varied.

    Args:
        model: The model, as `tomlens.load_model` returns it.
        items: Pairs, or multiple-choice questions.
        variations: One or more of the variations of `tomlens.stories.vary`. By default all.
        k: For pairs: also patch each head at the last token, and compare the top k heads under each
            variation with those of the originals.
        names: The characters' names in the stories, as in `tomlens.stories.vary`.
        method: For questions: how an answer is read, as in `evaluate`.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        A `Robustness`, with a row for the originals and for each variation.

    Examples:
        >>> result = tomlens.evaluate_robustness(model, tomlens.stories.false_belief(4), "names")
        >>> list(result.results)
        ['original', 'names']
    """
    listed = check_stimuli(items)
    # Fix each item's group (the story it belongs to) now, so that its variations inherit it.
    listed = [replace(i, group=g) for i, g in zip(listed, group_labels(listed), strict=True)]
    experiment = Experiment(model, **options)
    if k is not None:
        check_count("k", k)
        heads = len(experiment.view.layers_with("head")) * experiment.view.n_heads
        if not isinstance(listed[0], Pair) or k > heads:
            raise TomlensError(f"k needs pairs, and can be at most {heads}, the number of heads.")
    names = names if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    # An item that a variation cannot change is None in its list.
    varied = {name: try_vary(listed, name, experiment.seed, names) for name in as_list(variations)}
    varied = {ORIGINAL: listed} | varied
    kept = {name: [item for item in found if item is not None] for name, found in varied.items()}
    # Tokenize all varied pairs first, so that a bad one is refused before the model runs.
    for name, found in kept.items():
        if found and isinstance(found[0], Pair):
            with naming(f"Under {name!r}"):
                experiment.encode(found)

    right, parts = np.full((len(listed), len(varied)), np.nan), {}
    with quietly():
        for column, (name, found) in enumerate(kept.items()):
            if found:
                if k is None:
                    parts[name] = evaluate(model, found, controls=False, method=method, **options)
                else:
                    parts[name] = patch(model, found, "head", at="last", **options)
                right[[item is not None for item in varied[name]], column] = parts[name].hits
    coords = {"variation": list(varied), "group": ("item", group_labels(listed))}
    data = xr.Dataset({"right": (("item", "variation"), right)}, coords)
    record = experiment.record(listed, RobustnessArguments(k=k and int(k), method=method))
    return Robustness(data, listed, record, parts).issue_warnings()
