"""`probe`: a linear classifier on every head, beside shuffled labels and word counts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from tomlens.engine.adapter import Model
from tomlens.engine.experiment import Experiment
from tomlens.engine.identity import identify
from tomlens.engine.prompt_format import Format
from tomlens.errors import TomlensError, check_choice, check_count, check_number, counted
from tomlens.probes import solver
from tomlens.probes.features import check_place, collect
from tomlens.probes.solver import Linear
from tomlens.probes.splits import (
    as_statements,
    choose_splits,
    find_classes,
    labelled_items,
    read_labels,
    scenario_names,
)
from tomlens.results.edits import GivenEdits
from tomlens.results.probes import SLICES, VIEWS, Probes
from tomlens.stories import word_counts
from tomlens.stories.pair import Pair
from tomlens.stories.statement import Label, Statement

Fit = Callable[[Tensor, Tensor], Linear]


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
    edits: GivenEdits = None,
    format: Format | None = None,
    engine: str = "auto",
    seed: int = 0,
    progress: bool = True,
) -> Probes:
    """Fit a probe on each head or layer, rank them on other scenarios, and test them on the rest.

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
    experiment = Experiment(
        model, format=format, engine=engine, progress=progress, seed=seed, edits=edits
    )
    layers = experiment.layers(layers, "attn" if site == SLICES else site)
    classes, labels = _label(listed, target)
    splits, notes = choose_splits(listed, labels[target], experiment.seed)
    in_fit = {
        name for name in classes if len(set(labels[name][splits == "fit"])) == len(classes[name])
    }
    classes = {name: found for name, found in classes.items() if name in in_fit}

    activations = collect(experiment, items, site, at, layers)
    with experiment.bar("fit probes", len(classes) * (1 + n_shuffles), " fits") as bar:
        fitter = _Fitter(activations, splits, listed, experiment.adapter.device, bar.update)
        fitted = [
            fitter.fit(labels[name], len(found), method, C, n_shuffles, experiment.seed)
            for name, found in classes.items()
        ]
    if fitter.unconverged:
        notes.append(f"{counted(fitter.unconverged, 'probe')} did not converge. Lower C.")

    groups = np.array(scenario_names(listed))
    data = xr.concat(fitted, "target", join="outer", fill_value=0).drop_vars("class")
    data = data.assign(activations=activations).assign_coords(
        target=list(classes), group=("statement", groups), split=("statement", splits)
    )
    arguments = {"site": site, "at": at, "layers": layers, "method": method}
    record = experiment.record(listed, **arguments, C=C and float(C), n_shuffles=int(n_shuffles))
    record |= {
        "target": target,
        "format_given": asdict(experiment.encoder.format),
        "classes": classes,
        "fitted_on": identify(experiment.adapter),
        "groups": {
            name: sorted(set(groups[splits == name].tolist())) for name in ("fit", "select")
        },
        "notes": notes,
    }
    return Probes(data, listed, record)._warned()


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


class _Fitter:
    def __init__(
        self,
        activations: xr.DataArray,
        splits: np.ndarray,
        statements: Sequence[Statement],
        device: torch.device,
        progress: Callable[[], object],
    ) -> None:
        self._grid = activations.shape[1:3]
        self._members = {name: np.flatnonzero(splits == name) for name in ("fit", "select")}
        by_probe = torch.from_numpy(activations.values).flatten(1, 2).transpose(0, 1)
        self._device = device if device.type == "cuda" else torch.device("cpu")
        self._features = {n: by_probe[:, at].to(self._device) for n, at in self._members.items()}
        self._texts = [statements[index].text for index in self._members["fit"].tolist()]
        self._progress, self.unconverged = progress, 0

    def fit(
        self, labels: np.ndarray, count: int, method: str, c: float | None, shuffles: int, seed: int
    ) -> xr.Dataset:
        usual = 10.0 if count == 2 else 1.0
        fit: Fit = partial(solver.logistic, n_classes=count, c=c or usual)
        fit = fit if method == "logistic" else partial(solver.mean_difference, n_classes=count)
        real = {name: labels[members] for name, members in self._members.items()}
        probes, accuracy = self._run(fit, real)
        self.unconverged += probes.unconverged

        rng, winners = np.random.default_rng(seed), []
        for _ in range(shuffles):
            shuffled, scores = self._run(fit, {n: rng.permutation(y) for n, y in real.items()})
            best = int(scores["select"].argmax())
            kept = shuffled.weights[best].numpy().copy(), shuffled.bias[best].numpy().copy()
            winners.append((*kept, best, scores["select"][best]))
        weights, bias, cell, select = map(np.array, zip(*winners, strict=True))

        cells = ("layer", "head")
        return xr.Dataset(
            {
                "labels": ("statement", labels),
                "weights": (
                    (*cells, "class", "unit"),
                    probes.weights.unflatten(0, self._grid).numpy(),
                ),
                "bias": ((*cells, "class"), probes.bias.unflatten(0, self._grid).numpy()),
                **{f"{n}_accuracy": (cells, a.reshape(self._grid)) for n, a in accuracy.items()},
                "shuffled_weights": (("shuffle", "class", "unit"), weights),
                "shuffled_bias": (("shuffle", "class"), bias),
                "shuffled_cell": ("shuffle", cell),
                "shuffled_select": ("shuffle", select),
            },
            {"class": range(count)},
        ).merge(self._fit_words(real["fit"], count, usual), join="outer")

    def _run(
        self, fit: Fit, labels: dict[str, np.ndarray]
    ) -> tuple[Linear, dict[str, Float[np.ndarray, " probe"]]]:
        weights, bias, unconverged = fit(self._features["fit"], self._tensor(labels["fit"]))
        accuracy = {}
        for name, features in self._features.items():
            guesses = torch.baddbmm(bias[:, None], features, weights.mT).argmax(-1)
            accuracy[name] = (guesses.cpu().numpy() == labels[name]).mean(1)
        self._progress()
        return Linear(weights.cpu(), bias.cpu(), unconverged), accuracy

    def _fit_words(self, labels: np.ndarray, count: int, c: float) -> xr.Dataset:
        vocabularies = word_counts.vocabularies(self._texts)
        features = [feature for vocabulary in vocabularies for feature in vocabulary]
        weights, biases = np.zeros((len(vocabularies), count, len(features)), np.float32), []
        for of_baseline, vocabulary in zip(weights, vocabularies, strict=True):
            # A column of zeros, for texts with no words at all.
            table = self._tensor(word_counts.presence(self._texts, [*vocabulary, ""]))
            fitted = solver.logistic(table[None], self._tensor(labels), count, c)
            of_baseline[:, np.isin(features, vocabulary)] = fitted.weights[0, :, :-1].cpu()
            biases.append(fitted.bias[0].cpu().numpy())
        return xr.Dataset(
            {
                "word_weights": (("baseline", "class", "feature"), weights),
                "word_bias": (("baseline", "class"), np.array(biases)),
            },
            {"baseline": list(word_counts.BASELINES), "feature": features, "class": range(count)},
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self._device)
