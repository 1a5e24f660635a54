"""`probe`: a linear classifier on every head, beside shuffled labels and word counts."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Unpack

import numpy as np
import xarray as xr
from jaxtyping import Int

from tomlens.engine.model.identity import identify
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, check_choice, check_count, check_number, counted
from tomlens.methods.probes.features import check_place, collect
from tomlens.methods.probes.fitter import Fitter
from tomlens.methods.probes.result import SLICES, VIEWS, Probes
from tomlens.methods.probes.splits import (
    as_statements,
    choose_splits,
    find_classes,
    labelled_items,
    read_labels,
    rotations,
    scenario_names,
)
from tomlens.stories.pair import Pair
from tomlens.stories.statement import Label, Statement


@public_method(without=["metric"])
def probe(
    model: Model,
    statements: Iterable[Statement] | Iterable[Pair],
    target: str | None = None,
    *,
    site: str = "head",
    at: str = "last",
    layers: int | Iterable[int] | None = None,
    method: str = "logistic",
    C: float | None = None,
    n_shuffles: int = 5,
    **options: Unpack[RunOptions],
) -> Probes:
    """Fit a probe on each head or layer, rank them on other scenarios, and test them on the rest.

    The roles rotate, so that every scenario is tested once.

    Args:
        statements: Or pairs. Their own label is "side", which is 1 for clean; for any other
            target, `tomlens.stories.statements(pairs)` is probed.
        target: "oracle", "protagonist" or "joint", which are all fitted where the labels allow
            (see `.view`); or any other label.
        site: As in `patch`, but not "pattern"; or "slices", equal cuts of the attention output.
        at: "last", or the mean over "all" tokens or over a span.
        method: "logistic" or "mean_difference".
        C: scikit-learn's inverse penalty. By default 10 for two classes, and 1 for more.
        n_shuffles: How often the whole procedure is repeated with shuffled labels.
        seed: For the split, the shuffles and the intervals.
    """
    if not isinstance(target, str | None):
        raise TomlensError(f"target must be the name of one label, not {target!r}.")
    items, listed = as_statements(labelled_items(statements, target))
    check_place(site, at)
    check_choice("method", method, ("logistic", "mean_difference"))
    check_count("n_shuffles", n_shuffles)
    _check_penalty(C, method)
    target = _only_label(listed) if target is None else target
    experiment = Experiment(model, **options)
    layers = experiment.layers(layers, "attn" if site == SLICES else site)
    classes, labels = _label(listed, target)
    splits, notes = choose_splits(listed, labels[target], experiment.seed)
    in_fit = {
        name for name in classes if len(set(labels[name][splits == "fit"])) == len(classes[name])
    }
    classes = {name: found for name, found in classes.items() if name in in_fit}

    activations = collect(experiment, items, site, at, layers)
    rotated = rotations(listed, labels[target], experiment.seed)
    total = len(classes) * (1 + n_shuffles) * (1 + len(rotated))
    with experiment.loop.bar("fit probes", total, "fits") as bar:
        fitter = Fitter(activations, listed, method, C, n_shuffles, experiment, bar.update)
        fitted = [fitter.fit(labels[name], len(found), splits) for name, found in classes.items()]
        for one, (name, found) in zip(fitted, classes.items(), strict=True) if rotated else ():
            one.update(fitter.cross_fit(labels[name], len(found), rotated))
    if fitter.unconverged:
        notes.append(f"{counted(fitter.unconverged, 'probe')} did not converge. Lower C.")

    groups = np.array(scenario_names(listed))
    data = xr.concat(fitted, "target", join="outer", fill_value=0).drop_vars("class")
    data = data.assign(activations=activations).assign_coords(
        target=list(classes), group=("statement", groups), split=("statement", splits)
    )
    arguments = {"site": site, "at": at, "layers": layers, "method": method}
    record = experiment.record(
        listed, {**arguments, "C": C and float(C), "n_shuffles": int(n_shuffles)}
    )
    record |= {
        "target": target,
        "format_given": asdict(experiment.encoder.format),
        "classes": classes,
        "fitted_on": identify(experiment.view),
        "groups": {
            name: sorted(set(groups[splits == name].tolist())) for name in ("fit", "select")
        },
        "notes": notes,
    }
    return Probes(data, listed, record).issue_warnings()


def _check_penalty(c: float | None, method: str) -> None:
    if c is not None:
        check_number("C", c)
        if c <= 0 or method != "logistic":
            raise TomlensError("C must be above 0, and belongs to method='logistic'.")


def _only_label(statements: Sequence[Statement]) -> str:
    names = list(statements[0].labels)
    if len(names) != 1:
        raise TomlensError(f"Name the target. The labels are: {', '.join(map(repr, names))}.")
    return names[0]


def _label(
    statements: Sequence[Statement], target: str
) -> tuple[dict[str, list[Label]], dict[str, Int[np.ndarray, " statement"]]]:
    """For the target, and for the other views of a belief where the labels allow them."""
    classes, numbers = {}, {}
    for name in VIEWS if target in VIEWS else [target]:
        try:
            labels = read_labels(statements, name)
            classes[name] = find_classes(labels, name)
        except TomlensError:
            if name == target:
                raise
            continue
        numbers[name] = np.array([classes[name].index(label) for label in labels])
    return classes, numbers
