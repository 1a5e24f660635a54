import pytest
import torch
from numpy.testing import assert_allclose

import tomlens
from tests import by_hand
from tests.samples import UNEQUAL

BY_HAND = {
    "logit_diff": lambda answer, foil: answer.sum() - foil.sum(),
    "mean_logit_diff": lambda answer, foil: answer.mean() - foil.mean(),
    "first_token": lambda answer, foil: answer[0] - foil[0],
    "probability": lambda answer, foil: answer.sum().exp(),
}


@pytest.mark.parametrize("metric", BY_HAND)
def test_metrics_use_every_token_of_both_answers(any_model, metric):
    result = tomlens.evaluate(any_model, UNEQUAL, metric=metric)
    for index, pair in enumerate(UNEQUAL):
        both = [by_hand.logprobs(any_model, pair.corrupt, a) for a in (pair.answer, pair.foil)]
        assert len(both[1]) > 1
        assert_allclose(result.corrupt[index], BY_HAND[metric](*both), rtol=1e-3)


@torch.no_grad()
def test_kl_is_measured_from_the_clean_run(model):
    pair = UNEQUAL[0]
    clean, corrupt = (model(text)[0, -1].softmax(-1) for text in (pair.clean, pair.corrupt))
    sweep = tomlens.patch(model, [pair], "resid_post", at="last", metric="kl")
    assert_allclose(sweep.corrupt, (clean * (clean / corrupt).log()).sum(), atol=1e-4)
    assert_allclose(sweep.clean, 0, atol=1e-5)
    assert_allclose(sweep.effect[-1], 1, atol=1e-4)


def test_a_users_metric_is_used_but_does_not_decide_accuracy(model):
    def answer_logit(out):
        return out.logits[:, out.answer[0]]

    result, pair = tomlens.evaluate(model, UNEQUAL, metric=answer_logit), UNEQUAL[0]
    expected = model(pair.clean)[0, -1, model.to_single_token(" box")].item()
    assert_allclose(result.clean[0], expected, atol=1e-4)
    assert result.record["metric"] == "answer_logit"
    assert result.accuracy == tomlens.evaluate(model, UNEQUAL).accuracy


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda logits: logits[:, -1, 3], "gets a readout"),
        (lambda out: out.logits.mean(), "one score for each"),
        (lambda out: out.logits[:, 0] / 0, "pair 0.*not finite"),
    ],
)
def test_a_faulty_metric_is_an_error(model, metric, message):
    with pytest.raises(tomlens.TomlensError, match=message):
        tomlens.patch(model, UNEQUAL, "head", metric=metric)
