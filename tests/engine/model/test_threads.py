"""Calls on one model take turns, and no thread sees another's edits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tomlens
from tests.samples import transfers

PAIRS, ABLATION = transfers(2), tomlens.ablate([(0, 0), (1, 1)], "zero")


def scores(model, **options):
    return tomlens.evaluate(model, PAIRS, **options).to_frame(per_pair=True)["clean"].tolist()


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_plain_and_ablated_evaluations_side_by_side(model, engine):
    edits = [None, ABLATION] * 8
    expected = [scores(model, edits=one, engine=engine) for one in edits[:2]]
    assert expected[0] != pytest.approx(expected[1], abs=0.01)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda one: scores(model, edits=one, engine=engine), edits)
    assert list(found) == expected * 8


def test_intervene_holds_for_its_own_thread_alone(model):
    plain, logits = scores(model), model(PAIRS[0].clean)
    with tomlens.intervene(model, ABLATION), ThreadPoolExecutor(1) as pool:
        assert scores(model) != pytest.approx(plain, abs=0.01)
        assert pool.submit(scores, model).result() == plain
        assert pool.submit(model, PAIRS[0].clean).result().equal(logits)


def test_exported_hooks_leave_another_threads_evaluation_alone(model):
    plain = scores(model)
    with model.hooks(tomlens.fwd_hooks(model, ABLATION)), ThreadPoolExecutor(1) as pool:
        assert scores(model) != pytest.approx(plain, abs=0.01)
        assert pool.submit(scores, model).result() == pytest.approx(plain, abs=1e-4)
