import pytest
from numpy.testing import assert_allclose

import tomlens
from tomlens import stories


def test_it_solves_the_stories_and_their_controls(planted):
    result = tomlens.evaluate(planted.model, planted.pairs(32, seed=5), engine="fast")
    assert result.verdict.startswith("Passes")
    assert [r.accuracy["both"].value for r in (result, *result.controls.values())] == [1] * 6


def test_transformer_lens_runs_it_like_any_other(planted):
    model, pair = planted.model, planted.pairs(1)[0]
    logits, cache = model.run_with_cache(pair.clean)
    assert model.to_string(logits[0, -1].argmax()) == f" {pair.answer}"
    layer, head = planted.heads[1]
    attended = cache["pattern", layer][0, head, -1].argmax()
    assert model.to_str_tokens(pair.clean)[attended] == " not"
    assert model.to_string(model.to_tokens("Zoë's kettle")[0, 1:]) == "Zoë's kettle"


@pytest.mark.parametrize("at", ["last", "all"])
def test_patching_finds_the_true_heads_and_not_the_decoy(planted, at):
    sweep = tomlens.patch(planted.model, planted.pairs(8), "head", at=at)
    assert sorted(sweep.top(3)) == planted.heads
    assert [cell.effect for cell in sweep.top(3)] == pytest.approx([1, 0.5, 0.5], abs=0.1)
    assert (abs(sweep.effect) > 1e-3).sum() == 3
    slow = tomlens.patch(planted.model, planted.pairs(1), "head", at=at, engine="reference")
    assert_allclose(sweep.scores[:1], slow.scores, atol=1e-4)


def test_the_true_heads_are_specific_to_belief(planted):
    pairs = planted.pairs(8)
    photos = tomlens.patch(planted.model, stories.control(pairs, "photograph"), "head")
    assert photos.top(1) == [planted.photograph_head]
    assert sorted((tomlens.patch(planted.model, pairs, "head") - photos).top(3)) == planted.heads


def test_probing_finds_the_decoy_too(planted, planted_probes):
    probes = tomlens.probe(planted.model, planted.pairs(32))
    assert probes.top(4) == [*planted.heads, planted.decoy]
    assert sorted(probes.accuracy.values.ravel())[-5:] == [0.5, 1, 1, 1, 1]
    for view in ("oracle", "protagonist", "joint"):
        assert planted_probes.view(view).top(2) == [planted.heads[-1], planted.decoy]
        assert planted_probes.view(view).verdict.startswith("Decodable beyond word counts")


def test_only_steering_the_true_heads_flips_answers(planted):
    probes, new = tomlens.probe(planted.model, planted.pairs(32)), planted.pairs(8, seed=1)

    def right(head, alpha):
        steering = probes.steering(alpha=alpha, heads=[head])
        accuracy = tomlens.evaluate(planted.model, new, edits=steering, controls=False).accuracy
        return accuracy["clean"].value, accuracy["corrupt"].value

    for head in planted.heads:
        assert (right(head, 5), right(head, -5)) == ((1, 0), (0, 1))
    assert right(planted.decoy, 50) == right(planted.decoy, -50) == (1, 1)


def test_only_ablating_the_true_heads_closes_the_gap(planted):
    def gap(heads):
        edits = tomlens.ablate(heads)
        return tomlens.evaluate(
            planted.model, planted.pairs(8), edits=edits, controls=False
        ).gap.value

    assert gap(planted.heads) == pytest.approx(0, abs=1e-3)
    assert gap([planted.decoy]) > 7
