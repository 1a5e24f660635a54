"""Fits a probe on every head, and its two controls: shuffled labels and word counts.

`probe` calls this, and `fitted.py` reads the arrays that it returns. Each *statement*, a labelled
text, is in one *split*: "fit" trains the probes, "select" ranks them, and "test" measures them. A
*rotation* is one of several such divisions, which together test every statement once. The controls
show what accuracy takes no real signal: the first repeats the fit and the choice of the best probe
with permuted labels, and the second (`word_counts.py`) sees only the text's words.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.run.experiment import Experiment
from tomlens.methods.probes import solver, word_counts
from tomlens.methods.probes.solver import Linear
from tomlens.stories.statement import SPLITS, Statement

_CELLS = ("layer", "head")


class _Fit(NamedTuple):
    """One fit of all the probes.

    Attributes:
        right: For each split, whether each probe is right on each statement.
        best: The probe that is most accurate on "select". A tie goes to the one that gives the
            right labels the highest mean log-probability.
    """

    probes: Linear
    right: dict[str, np.ndarray]
    best: int


class _WordModel(NamedTuple):
    """A linear classifier on which of these words and phrases a text has."""

    vocabulary: list[str]
    weights: Float[np.ndarray, "n_classes feature"]
    bias: Float[np.ndarray, " n_classes"]


class Fitter:
    """Fits probes on one set of activations, for any target and any division into splits.

    Its arguments are those of `probe`. `progress` is called after each fit of all the probes.

    Attributes:
        unconverged: How many of the probes that `fit` returned stopped before they converged.
    """

    def __init__(
        self,
        activations: xr.DataArray,
        statements: Sequence[Statement],
        method: str,
        c: float | None,
        shuffles: int,
        experiment: Experiment,
        progress: Callable[[], object],
    ) -> None:
        self._grid, device = activations.shape[1:3], experiment.view.device
        self._by_probe = torch.from_numpy(activations.values).flatten(1, 2).transpose(0, 1)
        self._device = device if device.type == "cuda" else torch.device("cpu")
        self._texts = np.array([statement.text for statement in statements], object)
        self._method, self._c, self._shuffles, self._seed = method, c, shuffles, experiment.seed
        self._progress, self.unconverged = progress, 0

    def fit(self, labels: np.ndarray, n_classes: int, splits: np.ndarray) -> xr.Dataset:
        """Fit on one division into splits, and return the weights and their accuracies.

        The result has the weights of every probe, of the best probe under each shuffle of the
        labels, and of the word-count baselines.
        """
        features, rng = self._features(splits, SPLITS[:2]), np.random.default_rng(self._seed)
        real = {name: labels[splits == name] for name in features}
        probes, right, _ = self._fit_once(features, real, n_classes)
        self.unconverged += probes.unconverged
        data: dict[str, Any] = {"labels": ("statement", labels)}
        weights, bias = (one.unflatten(0, self._grid).numpy() for one in probes[:2])
        data["weights"] = (*_CELLS, "class", "unit"), weights
        data["bias"] = (*_CELLS, "class"), bias
        for name, hits in right.items():
            data[f"{name}_accuracy"] = _CELLS, hits.mean(1).reshape(self._grid)

        winners = []
        for _ in range(self._shuffles):
            fit = self._fit_once(features, _shuffle(real, rng), n_classes)
            select = fit.right["select"].mean(1)
            best = int(select.argmax())
            kept = fit.probes.weights[best].numpy().copy(), fit.probes.bias[best].numpy().copy()
            winners.append((*kept, best, select[best]))
        weights, bias, cell, select = map(np.array, zip(*winners, strict=True))
        data["shuffled_weights"] = ("shuffle", "class", "unit"), weights
        data["shuffled_bias"] = ("shuffle", "class"), bias
        data["shuffled_cell"], data["shuffled_select"] = ("shuffle", cell), ("shuffle", select)

        words = self._fit_words(self._texts[splits == "fit"].tolist(), real["fit"], n_classes)
        listed = pd.Index(list(dict.fromkeys(f for one in words for f in one.vocabulary)))
        table = np.zeros((len(words), n_classes, len(listed)), np.float32)
        for rows, one in zip(table, words, strict=True):
            rows[:, listed.get_indexer(pd.Index(one.vocabulary))] = one.weights
        data["word_weights"] = ("baseline", "class", "feature"), table
        data["word_bias"] = ("baseline", "class"), np.array([one.bias for one in words])
        coords = {"class": range(n_classes), "baseline": list(word_counts.BASELINES)}
        return xr.Dataset(data, coords | {"feature": listed.tolist()})

    def cross_fit(
        self, labels: np.ndarray, n_classes: int, rotations: Sequence[np.ndarray]
    ) -> dict[str, tuple[Any, np.ndarray]]:
        """Fit on each rotation of the splits, and return what happened to each tested statement.

        That is whether each probe, each shuffle's best probe and each baseline was right on it, and
        which probe its rotation chose. No weights are kept.
        """
        rng, n = np.random.default_rng(self._seed), len(labels)
        right, chosen = np.zeros((n, len(self._by_probe)), bool), np.zeros(n, int)
        shuffled = np.zeros((n, self._shuffles), bool)
        by_words = np.zeros((n, len(word_counts.BASELINES)), bool)
        for splits in rotations:
            features, tested = self._features(splits, SPLITS), splits == "test"
            real = {name: labels[splits == name] for name in features}
            fit = self._fit_once(features, real, n_classes)
            right[tested], chosen[tested] = fit.right["test"].T, fit.best
            for number in range(self._shuffles):
                fit = self._fit_once(features, _shuffle(real, rng), n_classes)
                shuffled[tested, number] = fit.right["test"][fit.best]
            words = self._fit_words(self._texts[splits == "fit"].tolist(), real["fit"], n_classes)
            for number, (vocabulary, weights, bias) in enumerate(words):
                table = word_counts.presence(self._texts[tested].tolist(), vocabulary)
                by_words[tested, number] = (table @ weights.T + bias).argmax(1) == real["test"]
        return {
            "crossed_right": (("statement", *_CELLS), right.reshape(n, *self._grid)),
            "crossed_cell": ("statement", chosen),
            "crossed_shuffled": (("statement", "shuffle"), shuffled),
            "crossed_words": (("statement", "baseline"), by_words),
        }

    def _features(self, splits: np.ndarray, names: Sequence[str]) -> dict[str, Tensor]:
        """The activations of each named split, over probe, statement and unit."""
        return {n: self._by_probe[:, np.flatnonzero(splits == n)].to(self._device) for n in names}

    def _fit_once(
        self, features: dict[str, Tensor], labels: dict[str, np.ndarray], n_classes: int
    ) -> _Fit:
        """Fit all probes on the "fit" split, and score them on every split that is given."""
        given = features["fit"], self._tensor(labels["fit"]), n_classes
        if self._method == "logistic":
            weights, bias, unconverged = solver.logistic(*given, self._c or _default_c(n_classes))
        else:
            weights, bias, unconverged = solver.mean_difference(*given)
        scores = {n: torch.baddbmm(bias[:, None], x, weights.mT) for n, x in features.items()}
        right = {n: found.argmax(-1).cpu().numpy() == labels[n] for n, found in scores.items()}
        select = scores["select"].log_softmax(-1).cpu().numpy()
        sureness = select[:, np.arange(select.shape[1]), labels["select"]].mean(1)
        best = int(np.lexsort((-sureness, -right["select"].mean(1)))[0])
        self._progress()
        return _Fit(Linear(weights.cpu(), bias.cpu(), unconverged), right, best)

    def _fit_words(self, texts: list[str], labels: np.ndarray, n_classes: int) -> list[_WordModel]:
        """Fit one logistic classifier for each of `word_counts.BASELINES`."""
        found, targets, c = [], self._tensor(labels), _default_c(n_classes)
        for vocabulary in word_counts.vocabularies(texts):
            # The extra column of zeros keeps the table from being empty if no text has a word.
            table = self._tensor(word_counts.presence(texts, [*vocabulary, ""]))
            weights, bias, _ = solver.logistic(table[None], targets, n_classes, c)
            kept = weights[0, :, :-1].cpu().numpy(), bias[0].cpu().numpy()
            found.append(_WordModel(vocabulary, *kept))
        return found

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self._device)


def _shuffle(labels: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    return {split: rng.permutation(found) for split, found in labels.items()}


def _default_c(n_classes: int) -> float:
    """The default inverse L2 penalty, which scikit-learn calls `C`."""
    return 10.0 if n_classes == 2 else 1.0
