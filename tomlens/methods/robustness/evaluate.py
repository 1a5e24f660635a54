"""`evaluate_robustness`: accuracy and top heads under each variation."""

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
from tomlens.methods.robustness.result import ORIGINAL, Robustness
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
    """How much of the accuracy holds under each variation of `tomlens.stories.vary`.

    Args:
        k: For pairs: also sweep the heads at the last token, and compare the top k.
        names: As in `vary`. `method` is that of `evaluate`, for questions.
    """
    listed = check_stimuli(items)
    listed = [replace(i, group=g) for i, g in zip(listed, group_labels(listed), strict=True)]
    experiment = Experiment(model, **options)
    if k is not None:
        check_count("k", k)
        heads = len(experiment.view.layers_with("head")) * experiment.view.n_heads
        if not isinstance(listed[0], Pair) or k > heads:
            raise TomlensError(f"k needs pairs, and can be at most {heads}, the number of heads.")
    names = names if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    chosen = as_list(variations)
    varied = {ORIGINAL: listed} | {
        name: try_vary(listed, name, experiment.seed, names) for name in chosen
    }
    kept = {name: [item for item in found if item is not None] for name, found in varied.items()}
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
    record = experiment.record(listed, {"k": k and int(k), "method": method})
    return Robustness(data, listed, record, parts).issue_warnings()
