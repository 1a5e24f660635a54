"""Fitting every head's probe and its controls: on one split, and on each of several in turn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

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


class _Run(NamedTuple):
    probes: Linear
    # For each split, over probe and statement.
    right: dict[str, np.ndarray]
    # The probe that is best on select. Of equals, the one that is surest of the right labels.
    best: int


class _Words(NamedTuple):
    vocabulary: list[str]
    weights: Float[np.ndarray, "n_classes feature"]
    bias: Float[np.ndarray, " n_classes"]


class Fitter:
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

    def fit(self, labels: np.ndarray, count: int, splits: np.ndarray) -> xr.Dataset:
        """The weights of the probes, of the best one under each shuffle, and of the baselines."""
        features = self._features(splits, SPLITS[:2])
        real = {name: labels[splits == name] for name in features}
        probes, right, _ = self._run(features, real, count)
        self.unconverged += probes.unconverged

        rng, winners = np.random.default_rng(self._seed), []
        for _ in range(self._shuffles):
            run = self._run(features, {n: rng.permutation(y) for n, y in real.items()}, count)
            select = run.right["select"].mean(1)
            best = int(select.argmax())
            kept = run.probes.weights[best].numpy().copy(), run.probes.bias[best].numpy().copy()
            winners.append((*kept, best, select[best]))
        weights, bias, cell, select = map(np.array, zip(*winners, strict=True))

        words = self._fit_words(self._texts[splits == "fit"].tolist(), real["fit"], count)
        listed = pd.Index(list(dict.fromkeys(f for one in words for f in one.vocabulary)))
        table = np.zeros((len(words), count, len(listed)), np.float32)
        for rows, one in zip(table, words, strict=True):
            rows[:, listed.get_indexer(pd.Index(one.vocabulary))] = one.weights
        accuracies = {
            f"{n}_accuracy": (_CELLS, r.mean(1).reshape(self._grid)) for n, r in right.items()
        }
        return xr.Dataset(
            {
                "labels": ("statement", labels),
                "weights": (
                    (*_CELLS, "class", "unit"),
                    probes.weights.unflatten(0, self._grid).numpy(),
                ),
                "bias": ((*_CELLS, "class"), probes.bias.unflatten(0, self._grid).numpy()),
                **accuracies,
                "shuffled_weights": (("shuffle", "class", "unit"), weights),
                "shuffled_bias": (("shuffle", "class"), bias),
                "shuffled_cell": ("shuffle", cell),
                "shuffled_select": ("shuffle", select),
                "word_weights": (("baseline", "class", "feature"), table),
                "word_bias": (("baseline", "class"), np.array([one.bias for one in words])),
            },
            {
                "class": range(count),
                "baseline": list(word_counts.BASELINES),
                "feature": listed.tolist(),
            },
        )

    def cross_fit(
        self, labels: np.ndarray, count: int, rotations: Sequence[np.ndarray]
    ) -> xr.Dataset:
        """Whether each statement is right in the rotation that tests it, and its chosen head."""
        rng, n = np.random.default_rng(self._seed), len(labels)
        right, chosen = np.zeros((n, len(self._by_probe)), bool), np.zeros(n, int)
        shuffled = np.zeros((n, self._shuffles), bool)
        by_words = np.zeros((n, len(word_counts.BASELINES)), bool)
        for splits in rotations:
            features, tested = self._features(splits, SPLITS), splits == "test"
            real = {name: labels[splits == name] for name in features}
            run = self._run(features, real, count)
            right[tested], chosen[tested] = run.right["test"].T, run.best
            for number in range(self._shuffles):
                run = self._run(features, {n: rng.permutation(y) for n, y in real.items()}, count)
                shuffled[tested, number] = run.right["test"][run.best]
            fitted = self._fit_words(self._texts[splits == "fit"].tolist(), real["fit"], count)
            for number, (vocabulary, weights, bias) in enumerate(fitted):
                table = word_counts.presence(self._texts[tested].tolist(), vocabulary)
                by_words[tested, number] = (table @ weights.T + bias).argmax(1) == real["test"]
        return xr.Dataset(
            {
                "crossed_right": (("statement", *_CELLS), right.reshape(n, *self._grid)),
                "crossed_cell": ("statement", chosen),
                "crossed_shuffled": (("statement", "shuffle"), shuffled),
                "crossed_words": (("statement", "baseline"), by_words),
            }
        )

    def _features(self, splits: np.ndarray, names: Sequence[str]) -> dict[str, Tensor]:
        return {n: self._by_probe[:, np.flatnonzero(splits == n)].to(self._device) for n in names}

    def _run(self, features: dict[str, Tensor], labels: dict[str, np.ndarray], count: int) -> _Run:
        given = features["fit"], self._tensor(labels["fit"]), count
        if self._method == "logistic":
            weights, bias, unconverged = solver.logistic(*given, self._c or _usual_c(count))
        else:
            weights, bias, unconverged = solver.mean_difference(*given)
        scores = {n: torch.baddbmm(bias[:, None], x, weights.mT) for n, x in features.items()}
        right = {n: found.argmax(-1).cpu().numpy() == labels[n] for n, found in scores.items()}
        select = scores["select"].log_softmax(-1).cpu().numpy()
        sureness = select[:, np.arange(select.shape[1]), labels["select"]].mean(1)
        best = int(np.lexsort((-sureness, -right["select"].mean(1)))[0])
        self._progress()
        return _Run(Linear(weights.cpu(), bias.cpu(), unconverged), right, best)

    def _fit_words(self, texts: list[str], labels: np.ndarray, count: int) -> list[_Words]:
        found = []
        for vocabulary in word_counts.vocabularies(texts):
            # A column of zeros, for texts with no words at all.
            table = self._tensor(word_counts.presence(texts, [*vocabulary, ""]))
            weights, bias, _ = solver.logistic(
                table[None], self._tensor(labels), count, _usual_c(count)
            )
            found.append(
                _Words(vocabulary, weights[0, :, :-1].cpu().numpy(), bias[0].cpu().numpy())
            )
        return found

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self._device)


def _usual_c(count: int) -> float:
    return 10.0 if count == 2 else 1.0
