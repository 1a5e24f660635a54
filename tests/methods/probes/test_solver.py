import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid

from tomlens.methods.probes import solver


def problem(items, units, classes, signal, seed=0):
    """Three heads, with units of very different scales and far from zero, as real ones are."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(items) % classes) * (rng.random(items) > 0.2)
    features = (
        rng.normal(size=(3, items, units))
        + signal * rng.normal(size=(3, classes, units))[:, labels]
    )
    features = (
        features @ np.linalg.qr(rng.normal(size=(units, units))).Q * rng.lognormal(0, 1, units)
    )
    return (features + rng.normal(0, 3, units)).astype(np.float32), labels


@pytest.mark.parametrize("signal", [0, 0.2, 1])
@pytest.mark.parametrize(("items", "units"), [(320, 64), (60, 64), (50, 300)])
@pytest.mark.parametrize(("classes", "c"), [(2, 10), (4, 1)])
def test_logistic_probes_are_scikit_learns(items, units, classes, c, signal):
    features, labels = problem(items, units, classes, signal)
    ours = solver.logistic(torch.tensor(features), torch.tensor(labels), classes, c)
    assert ours.unconverged == 0
    for x, weights, bias in zip(features, ours.weights.numpy(), ours.bias.numpy(), strict=True):
        theirs = LogisticRegression(C=c, solver="newton-cg", tol=1e-9, max_iter=1000)
        theirs.fit(x.astype(float), labels)
        rows = weights if classes > 2 else np.diff(weights, axis=0)
        assert np.linalg.norm(rows - theirs.coef_) < 0.01 * np.linalg.norm(theirs.coef_)
        chances = torch.tensor(x @ weights.T + bias).softmax(1)
        assert_allclose(chances, theirs.predict_proba(x.astype(float)), atol=2e-3)


def test_a_dead_head_and_a_huge_unit_are_fitted():
    features, labels = problem(80, 16, 2, 1)
    features[0] = 3.0
    features[1, :, 0] = 1e4 * features[1, :, 1] + 1e5
    fitted = solver.logistic(torch.tensor(features), torch.tensor(labels), 2, 10)
    guesses = (torch.tensor(features) @ fitted.weights.mT + fitted.bias[:, None]).argmax(-1).numpy()
    assert not fitted.weights[0].any()
    assert (guesses[0] == np.bincount(labels).argmax()).all()
    assert (guesses[1:] == labels).mean() > 0.95


def test_a_fit_that_stops_early_is_counted(monkeypatch):
    monkeypatch.setattr(solver, "MAX_STEPS", 3)
    features, labels = problem(60, 64, 2, 1)
    assert solver.logistic(torch.tensor(features), torch.tensor(labels), 2, 10).unconverged == 3


def test_a_mean_difference_probe_picks_the_nearest_mean():
    features, labels = problem(90, 8, 3, 0.3)
    ours = solver.mean_difference(torch.tensor(features), torch.tensor(labels), 3)
    for x, weights, bias in zip(features, ours.weights.numpy(), ours.bias.numpy(), strict=True):
        assert (
            (x @ weights.T + bias).argmax(1) == NearestCentroid().fit(x, labels).predict(x)
        ).all()
