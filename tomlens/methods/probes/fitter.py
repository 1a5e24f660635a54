"""Fits a probe on every head, and its two controls: shuffled labels and word counts.

`probe` calls this, and `fitted.py` reads the arrays that it returns. Each *statement*, a labelled
text, is in one *split*: "fit" trains the probes, "select" ranks them, and "test" measures them. A
*rotation* is one of several such divisions, which together test every statement once. The controls
show what accuracy takes no real signal: the first repeats the fit and the choice of the best probe
with permuted labels, and the second (`word_counts.py`) sees only the text's words.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tomlens.engine.run.experiment import Experiment
from tomlens.methods.probes import solver, word_counts
from tomlens.methods.probes.solver import Linear
from tomlens.stories.statement import SPLITS, Statement


class _Fit(NamedTuple):
    """One fit of all the probes.

    Attributes:
        right: For each split, whether each probe is right on each statement.
        ranks: Each probe's place by its accuracy on "select", from 0. A tie goes to the one that
            gives the right labels the highest mean log-probability.
    """

    probes: Linear
    right: dict[str, np.ndarray]
    ranks: Int[np.ndarray, " probe"]

    @property
    def best(self) -> int:
        return int(self.ranks.argmin())


class _WordModel(NamedTuple):
    """A linear classifier on which of these words and phrases a text has."""

    vocabulary: list[str]
    weights: Float[np.ndarray, "n_classes feature"]
    bias: Float[np.ndarray, " n_classes"]


class Fitter:
    """Fits probes on one set of activations, for any target and any division into splits.

    Its arguments are those of `probe`. `progress` is called after each fit of all the probes, and
    `probed` marks the heads that get a probe, at every position; with None, all do.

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
        probed: Bool[np.ndarray, "layer head"] | None,
    ) -> None:
        self._axes, self._grid = activations.dims[1:-1], activations.shape[1:-1]
        self._texts, device = (
            word_counts.texts_seen(statements, activations),
            experiment.view.device,
        )
        probed = np.ones(self._grid[:2], bool) if probed is None else probed
        # The places in the flattened grid of the probes that are fitted.
        self._cells = np.flatnonzero(probed.repeat(len(self._texts)))
        by_cell = torch.from_numpy(activations.values).flatten(1, -2).transpose(0, 1)
        self._by_probe = by_cell if probed.all() else by_cell[self._cells]
        self._device = device if device.type == "cuda" else torch.device("cpu")
        self._method, self._c, self._shuffles, self._seed = method, c, shuffles, experiment.seed
        self._progress, self.unconverged = progress, 0

    def fit(self, labels: np.ndarray, n_classes: int, splits: np.ndarray) -> xr.Dataset:
        """Fit on one division into splits, and return the weights and their accuracies.

        The result has the weights of every probe, of the best probe under each shuffle of the
        labels, and of the word-count baselines.
        """
        features, rng = self._features(splits, SPLITS[:2]), np.random.default_rng(self._seed)
        real = {name: labels[splits == name] for name in features}
        probes, right, ranks = self._fit_once(features, real, n_classes)
        self.unconverged += probes.unconverged
        data: dict[str, Any] = {"labels": ("statement", labels)}
        data["weights"] = (*self._axes, "class", "unit"), self._on_grid(probes.weights.numpy(), 0)
        data["bias"] = (*self._axes, "class"), self._on_grid(probes.bias.numpy(), 0)
        data["rank"] = self._axes, self._on_grid(ranks, len(ranks))
        for name, hits in right.items():
            data[f"{name}_accuracy"] = self._axes, self._on_grid(hits.mean(1), np.nan)

        winners = []
        for _ in range(self._shuffles):
            fit = self._fit_once(features, _shuffle(real, rng), n_classes)
            kept = (one[fit.best].numpy().copy() for one in (fit.probes.weights, fit.probes.bias))
            winners.append((*kept, self._cells[fit.best], fit.right["select"][fit.best].mean()))
        weights, bias, cell, select = map(np.array, zip(*winners, strict=True))
        data["shuffled_weights"] = ("shuffle", "class", "unit"), weights
        data["shuffled_bias"] = ("shuffle", "class"), bias
        data["shuffled_cell"], data["shuffled_select"] = ("shuffle", cell), ("shuffle", select)

        words = list(chain(*self._fit_words(splits, real["fit"], n_classes)))
        listed = pd.Index(list(dict.fromkeys(f for one in words for f in one.vocabulary)))
        table = np.zeros((len(words), n_classes, len(listed)), np.float32)
        for rows, one in zip(table, words, strict=True):
            rows[:, listed.get_indexer(pd.Index(one.vocabulary))] = one.weights
        axes = *self._axes[2:], "baseline", "class"
        shape = *self._grid[2:], len(word_counts.BASELINES), n_classes
        data["word_weights"] = (*axes, "feature"), table.reshape(*shape, len(listed))
        data["word_bias"] = axes, np.reshape([one.bias for one in words], shape)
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
        right = np.zeros((len(self._cells), n), bool)
        ranks, shuffled = np.zeros(right.shape, np.int32), np.zeros((n, self._shuffles), bool)
        by_words = np.zeros((n, len(self._texts), len(word_counts.BASELINES)), bool)
        for splits in rotations:
            features, tested = self._features(splits, SPLITS), splits == "test"
            real = {name: labels[splits == name] for name in features}
            fit = self._fit_once(features, real, n_classes)
            right[:, tested], ranks[:, tested] = fit.right["test"], fit.ranks[:, None]
            for number in range(self._shuffles):
                fit = self._fit_once(features, _shuffle(real, rng), n_classes)
                shuffled[tested, number] = fit.right["test"][fit.best]
            for position, words in enumerate(self._fit_words(splits, real["fit"], n_classes)):
                for number, (vocabulary, weights, bias) in enumerate(words):
                    table = word_counts.presence(self._texts[position, tested], vocabulary)
                    guesses = (table @ weights.T + bias).argmax(1)
                    by_words[tested, position, number] = guesses == real["test"]
        axes, by_words = ("statement", *self._axes), by_words.reshape(n, *self._grid[2:], -1)
        data: dict[str, tuple[Any, np.ndarray]] = {
            "crossed_right": (axes, np.moveaxis(self._on_grid(right, False), -1, 0)),
            "crossed_cell": ("statement", self._cells[ranks.argmin(0)]),
            "crossed_shuffled": (("statement", "shuffle"), shuffled),
            "crossed_words": (("statement", *self._axes[2:], "baseline"), by_words),
        }
        if "position" in axes:  # so that the best probe at each position can be chosen later
            data["crossed_rank"] = axes, np.moveaxis(self._on_grid(ranks, len(ranks)), -1, 0)
        return data

    def _on_grid(self, values: np.ndarray, fill: float) -> np.ndarray:
        """Spread a first axis of probes over the grid, with `fill` where there is no probe."""
        spread = np.full((math.prod(self._grid), *values.shape[1:]), fill, values.dtype)
        spread[self._cells] = values
        return spread.reshape(*self._grid, *values.shape[1:])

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
        ranks = np.lexsort((-sureness, -right["select"].mean(1))).argsort()
        self._progress()
        return _Fit(Linear(weights.cpu(), bias.cpu(), unconverged), right, ranks)

    def _fit_words(
        self, splits: np.ndarray, labels: np.ndarray, n_classes: int
    ) -> list[list[_WordModel]]:
        """The baselines of each position. Positions that see the same texts share one fit."""
        seen = list(map(tuple, self._texts[:, splits == "fit"]))
        fitted = {texts: self._fit_texts(texts, labels, n_classes) for texts in set(seen)}
        return [fitted[texts] for texts in seen]

    def _fit_texts(
        self, texts: Sequence[str], labels: np.ndarray, n_classes: int
    ) -> list[_WordModel]:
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
