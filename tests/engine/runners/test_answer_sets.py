"""Sets of acceptable answers, judged by probabilities that are summed by hand."""

from dataclasses import replace

import pytest
import torch
from numpy.testing import assert_allclose

import tomlens
from tests import by_hand
from tests.samples import EQUAL
from tomlens import TomlensError

# "box lid" and " box" are within "box". "red jar" and "red key" share their first token.
PAIR = replace(
    EQUAL[0], answer=["box lid", "box", " box", "red jar", "red key"], foil={"bag", "blue coin"}
)
SIDES = ["box", "red jar", "red key"], ["bag", "blue coin"]
FIRSTS = ["box", "red"], ["bag", "blue"]
WORDS = replace(EQUAL[0], answer=FIRSTS[0], foil=FIRSTS[1])


def added(model, text, answers, reduce=torch.sum, hooks=()):
    return sum(reduce(by_hand.logprobs(model, text, a, hooks)).exp() for a in answers)


def log_ratio(model, text, sides, **options):
    answer, foil = (added(model, text, side, **options) for side in sides)
    return (answer / foil).log().item()


def users_metric(out):
    return out.answer_logprobs.sum(1) - out.foil_logprobs.sum(1) + out.answer_logprobs[:, 0]


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_probabilities_add_in_every_metric(model, engine):
    text = PAIR.clean
    expected = {
        "logit_diff": log_ratio(model, text, SIDES),
        "mean_logit_diff": log_ratio(model, text, SIDES, reduce=torch.mean),
        "first_token": log_ratio(model, text, FIRSTS),
        "probability": added(model, text, SIDES[0]),
        users_metric: log_ratio(model, text, SIDES) + added(model, text, FIRSTS[0]).log(),
    }
    for metric, value in expected.items():
        data = tomlens.evaluate(model, [PAIR], metric=metric, engine=engine).data
        assert_allclose(data["clean"][0], value, rtol=1e-4, atol=1e-6 + 1e-4 * (value < 0))
    assert_allclose(data["clean_margin"][0], expected["logit_diff"], atol=1e-4)
    masses = [added(model, one, [*FIRSTS[0], *FIRSTS[1]]) for one in (text, PAIR.corrupt)]
    assert_allclose(data["answer_mass"][0], sum(masses) / 2, rtol=1e-4)
    assert abs(expected["first_token"] - log_ratio(model, text, (["box"], ["bag"]))) > 1e-2


def test_right_and_wrong_go_by_equally_many_words_counted_once(model):
    longer = replace(PAIR, answer=["red jar", "red key", "blue box"], foil="bag")
    # Cut to one word, this foil would be the start of an answer. So all are compared whole.
    clashing = replace(PAIR, answer=["box", "red jar"], foil="red bag")
    margins = tomlens.evaluate(model, [longer, clashing]).data["clean_margin"]
    both = (["red", "blue"], ["bag"]), (["box", "red jar"], ["red bag"])
    assert_allclose(margins, [log_ratio(model, PAIR.clean, sides) for sides in both], atol=1e-4)


def test_a_sweep_equals_a_patch_by_hand_and_its_screening_follows_it(model):
    sweep = tomlens.patch(model, [PAIR], "head", at="last")
    values = by_hand.read(model, PAIR.clean, "head", 1)
    hooks = [by_hand.write("head", 1, 2, [len(values) - 1], values[-1:])]
    assert_allclose(sweep.scores[0, 1, 2], log_ratio(model, PAIR.corrupt, SIDES, hooks=hooks), 1e-4)

    def by_logits(out):
        logits = out.logits[:, [answer[0] for answer in out.answers]]
        return logits[:, : out.accepted].logsumexp(1) - logits[:, out.accepted :].logsumexp(1)

    ours, theirs = (
        tomlens.patch(model, [WORDS], "head", at="last", screen=1, metric=metric).data
        for metric in ("logit_diff", by_logits)
    )
    for name in ours:
        assert_allclose(ours[name], theirs[name], atol=1e-4)


def test_attribution_and_the_lens_add_up_to_the_sets_difference(model):
    expected = log_ratio(model, PAIR.clean, FIRSTS)
    assert_allclose(tomlens.logit_lens(model, [PAIR]).values[0, 0, -1], expected, atol=1e-4)
    data = tomlens.attribute(model, [PAIR]).data.isel(pair=0, side=0)
    assert_allclose(data["values"].sum() + data["rest"].sum(), expected, atol=1e-4)
    # Each answer counts by its share of its set.
    shares = [added(model, PAIR.clean, [word]).item() for word in FIRSTS[0]]
    singles = [replace(PAIR, answer=word) for word in FIRSTS[0]]
    each = tomlens.attribute(model, singles).values[:, 0].values
    assert_allclose(data["values"], (each.T @ shares).T / sum(shares), atol=1e-4)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([], "one or more strings"),
        (["box", 3], "one or more strings"),
        (["box", " bag"], "are both 'bag'"),
        (["box", "bag lid"], "tokens of one answer begin the other"),
    ],
)
def test_bad_input(model, no_passes, answer, message):
    with pytest.raises(TomlensError, match=message):
        tomlens.evaluate(model, [replace(PAIR, answer=answer, foil="bag")])


def test_a_metric_that_reads_one_answer_of_a_set_is_refused(model):
    with pytest.raises(TomlensError, match=r"reads \.answer, but this pair has 2"):
        tomlens.evaluate(model, [WORDS], metric=lambda out: out.logits[:, out.answer[0]])
