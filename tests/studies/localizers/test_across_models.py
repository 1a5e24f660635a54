from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import tomlens
from tomlens import TomlensError
from tomlens.engine.model.loading import footprint
from tomlens.engine.model.view import ModelView
from tomlens.localizers import across_models, localize, study
from tomlens.studies.localizers.results import regression
from tomlens.studies.localizers.stimuli.atoms import CATEGORIES

_RNG = np.random.default_rng(1)
TAGS = {f"tom {n}": [c for c in CATEGORIES if _RNG.random() < 0.5] for n in range(20)}


def scores(shared=1.0, models=24):
    """Size helps everywhere; `shared` is the weight of a skill common to ToM and pragmatics."""
    rng, rows = np.random.default_rng(0), []
    sets = [*TAGS, *(f"pragmatics {n}" for n in range(6)), "language 0"]
    for model in range(models):
        size, skill = rng.uniform(-1, 1), rng.normal(0, 0.3)
        own = dict(zip(("tom", "pragmatics", "language"), rng.normal(0, 0.1, 3), strict=True))
        for name in sets:
            domain = name.split()[0]
            logit = size + own[domain] + shared * skill * (domain != "language")
            logit += ("desires" in TAGS.get(name, ())) + rng.normal(0, 0.05)
            rows.append((f"m{model}", name, domain, special.expit(logit), 500, 1e9 * 5**size))
    return pd.DataFrame(rows, columns=["model", "set", "domain", "accuracy", "items", "parameters"])


def test_the_published_correlation():
    found = regression.correlation_test(0.68, 48)
    assert found.p == pytest.approx(1.06e-7, rel=0.01)
    assert_allclose(found.r[1:], [0.49, 0.81], atol=0.005)


def test_leave_one_out_equals_refitting():
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(20, 4)), rng.normal(size=20)
    refits = [
        y[n] - design[n] @ np.linalg.lstsq(np.delete(design, n, 0), np.delete(y, n))[0]
        for n in range(20)
    ]
    assert_allclose(regression.leave_one_out(design, y), refits, atol=1e-8)


def test_the_partial_correlation_tells_a_shared_skill_from_size():
    shared, apart = (across_models(scores(weight)) for weight in (1, 0))
    expected = stats.pearsonr(apart.models["tom"], apart.models["pragmatics"])
    assert_allclose(apart.correlation.r, [expected.statistic, *expected.confidence_interval()])
    assert apart.correlation.r.low > 0.8
    assert apart.partial_correlation.r.low < 0 < shared.partial_correlation.r.low
    columns = shared.models.assign(log=np.log(shared.models["parameters"]))
    precision = np.linalg.inv(np.cov(columns[["tom", "pragmatics", "language", "log"]].T))
    by_hand = -precision[0, 1] / np.sqrt(precision[0, 0] * precision[1, 1])
    assert shared.partial_correlation.r.value == pytest.approx(by_hand)
    assert shared.comparison[0] > 1.8 * shared.comparison[1]
    assert abs(apart.comparison[0]) < 2 * apart.comparison[1]
    assert shared.domain_effect.high < 0


def test_the_best_atoms_subset_has_the_planted_category():
    ranking = across_models(scores(), atoms=TAGS).atoms()
    assert len(ranking) == ranking["categories"].nunique() == 128
    assert ranking["categories"][:64].str.contains("desires").all()
    twins = {name: ["beliefs", "desires"] * ("desires" in tags) for name, tags in TAGS.items()}
    ranking = across_models(scores(), atoms=twins).atoms()
    assert set(ranking["categories"][~ranking["rank_deficient"]]) == {"none", "beliefs", "desires"}
    lone = {name: ["percepts"] * (name == "tom 0") for name in TAGS}
    ranking = across_models(scores(), atoms=lone).atoms()
    assert ranking["categories"][~ranking["rank_deficient"]].tolist() == ["none"]


def test_studies_pool_their_contrasts_and_come_back_whole(tmp_path):
    planted = tomlens.planted.localizer_model()
    found = localize(planted.model, localizers="GB simple", n=20)
    one = study(planted.model, found, **planted.sets, n_random=1)
    studies = [deepcopy(one) for _ in range(5)]
    for number, copied in enumerate(studies):
        copied.record["model"] = f"model {number}"
    pooled = tomlens.load_result(across_models(studies).save(tmp_path / "models.tomlens"))
    assert_allclose(pooled.contrasts()["value"], one.to_frame()["value"], atol=1e-9)
    assert np.isnan(pooled.correlation.r.value)
    assert all(pooled.plot(kind).data for kind in ("scatter", "contrasts"))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (scores(models=4), "at least 5"),
        (scores().drop(columns="items"), "lack items"),
        (scores().iloc[1:], "'m0' has no score on 'tom 0'"),
        (scores().assign(accuracy=65), "from 0 to 1"),
        (scores().assign(instruct="no"), "True or False"),
        (scores().assign(parameters=7), "not in billions"),
        (scores().replace({"m3": None}), "a model and a set"),
        ([1, 2], "results of localizers.study"),
    ],
)
def test_bad_input(table, message):
    with pytest.raises(TomlensError, match=message):
        across_models(table)


@pytest.mark.parametrize("architecture", ["gpt2", "neox", "llama"])
def test_a_models_size_is_that_of_its_checkpoint(shared, architecture):
    model = shared(architecture, "bridge")
    assert ModelView(model).traits()["parameters"] == footprint(model.cfg.model_name).parameters
