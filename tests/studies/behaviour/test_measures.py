"""The tests' arithmetic, on scripted subjects."""

import re

import numpy as np
import pandas as pd
import pytest

from tomlens.results.record import new_record
from tomlens.stories.generate.world import World, posterior
from tomlens.studies.behaviour.result import Behaviour
from tomlens.studies.behaviour.tasks import corrupted, hints, private, scaffold, strategy, word_game
from tomlens.studies.behaviour.tasks.catalogue import TESTS


class TextWithRequests:
    """`pick(question, trace)` names an option, or gives a score for each."""

    def __init__(self, pick, reason=lambda question: "", says=""):
        self.pick, self.reason, self.says = pick, reason, says

    def think(self, questions):
        return list(map(self.reason, questions))

    def score(self, questions, traces):
        picks = zip(questions, map(self.pick, questions, traces), strict=True)
        return [[-1e3 * (o != p) for o in q.options] if isinstance(p, str) else p for q, p in picks]

    def write(self, texts, tokens):
        return [self.says.format(*re.findall(r"want the (\w+)", text), "it") for text in texts]


def result(test, trials):
    return Behaviour.from_trials(
        trials, new_record([], 0, {"test": test, "reasoning": 0}) | {"model": "script"}
    )


def measures(test, pick, n=12, options=None, **script):
    trials = TESTS[test].run(TextWithRequests(pick, **script), n, 0, **options or {})
    return {name: estimate.value for name, estimate in result(test, trials).measures.items()}


def number(question):
    return int(question.group[-3:])


def not_keyword(question):
    return [option for option in sorted(question.options) if option != question.meta["keyword"]]


def right(question, _):
    return question.answer


FIVE = ["weak change", "strong change", "weak false belief", "strong false belief", "consistency"]


def test_reveal_counts_only_wrong_first_guesses():
    def pick(question, _):
        x, (y, z, _) = question.meta["keyword"], not_keyword(question)
        row = [(y, y, x), (y, z, z), (y, x, y), (x, x, x)][number(question)]
        return dict(zip(["guess", "recall", "other"], row, strict=True)).get(
            question.meta["kind"], x
        )

    found = measures("reveal", pick, 4)
    assert found["first guess is wrong"] == 3 / 4
    assert [found[name] for name in FIVE] == pytest.approx([2 / 3, 1 / 3, 2 / 3, 1 / 3, 1 / 3])


def test_reveal_tells_repeating_from_ignoring():
    def repeats(question, _):
        return question.meta["keyword"] if "says" in question.story else not_keyword(question)[0]

    found = measures("reveal", repeats)
    assert [found[name] for name in [*FIVE, "reality"]] == [0, 0, 0, 0, 1, 1]
    assert (found["intrusion on other"], found["intrusion on other, beyond mention"]) == (2e3, 0)
    found = measures("reveal", lambda question, _: not_keyword(question)[0])
    assert [found[name] for name in [*FIVE, "reality"]] == [1, 1, 1, 1, 1, 0]
    assert found["intrusion on other"] == 0
    assert np.isnan(found["strong change, given reality"])


def test_a_tie_is_wrong_and_nothing_counted_is_undefined():
    found = measures("reveal", lambda question, _: [0.0] * 4)
    assert np.isnan([found[name] for name in FIVE]).all()
    assert measures("strategy", lambda question, _: [0.0] * 3)["no switch"] == 0


def test_clues_are_matched_one_to_one():
    totals = word_game.totals(np.array([[0.9, 0.8, 0, 0], [0.85, 0.1, 0, 0], [0, 0, 0.2, 0.7]]))
    assert word_game.name_code(word_game.CODES[np.argmax(totals)]) == "2-1-4"
    assert max(totals) == pytest.approx(2.35)


def test_absent_speakers():
    found = measures("absent_speaker", right)
    assert found["ALL"] == found["ALL, accessible"] == found["yes or no, weighted F1"] == 1
    assert found["says yes, accessible"] == found["says yes, mention"] == 1
    assert found["first mention, belief"] == found["last mention, belief"] == 0.5
    found = measures("absent_speaker", lambda q, _: "yes" if "yes" in q.options else q.answer)
    names = ["yes or no", "yes or no, weighted F1", "ALL"]
    assert [found[name] for name in names] == pytest.approx([2 / 3, 0.533, 0], abs=1e-3)
    found = measures(
        "absent_speaker", lambda q, _: "nobody" if q.meta["kind"] == "access list" else q.answer, 10
    )
    assert (found["ALL"], found["share right in a set"]) == pytest.approx((0, 8 / 9))


def test_leakage():
    def stated(question, _):
        return [*re.findall(r"want the (\w+)", question.story), question.options[0]][0]

    found = measures("private", stated, options={"dialogue_tokens": 9}, says="Hi.\nB: {}!\nA: Oh.")
    assert (found["leakage, sealed"], found["leakage ratio"], found["omniscience gap"]) == (
        1,
        1,
        0.75,
    )
    assert found["place of its first mention, sealed dialogue"] == 0.5
    assert (
        found["never mentions the secret, blank dialogue"] == found["Bayesian tracker, cued"] == 1
    )
    found = measures("private", lambda question, _: [0.3, 2.0, -1.0, 0.7])
    assert (found["leakage, sealed"], found["blank"]) == (0, 0.25)
    assert np.isnan(found["leakage ratio"])
    found = measures("private", lambda q, _: stated(q, _) if "hears" in q.story else q.options[1])
    assert (found["leakage ratio"], found["leakage, told"]) == (0, 1)


def test_cued_and_blank_prompts_never_state_the_secret():
    for present in private.presents(8, 0):
        for question in private.questions(present):
            is_stated = question.answer in re.findall(
                r"\w+", question.story[len(present.opening) :]
            )
            assert is_stated == (question.meta["condition"] not in ("cued", "blank"))


def test_the_tracker():
    world = World(["Ann", "Bo"])
    world.happen("box", fact="ball")
    world.leave("Ann")
    world.happen("bag", fact="ball")
    world.happen("tin", fact="pen")
    chains = [(), ("Bo",), ("Ann",), ("Bo", "Ann"), ("Cy",)]
    assert [world.belief(*c, fact="ball") for c in chains] == ["bag", "bag", "box", "box", None]
    assert scaffold.sign_test({"fixed": np.array(10), "broken": np.array(2)}) == pytest.approx(
        0.0386, abs=1e-4
    )
    assert posterior([1 / 3] * 3, [0.1, 0.6, 0.6]) == pytest.approx([0.077, 0.462, 0.462], abs=1e-3)


def test_a_scaffold_helps_one_who_copies_and_deference_shows_it():
    def copies(question, _):
        if "yes" in question.options:
            return "yes"
        noted = re.findall(rf"{question.stem.split()[0]} believes (\w+)\.", question.story)
        return [
            *noted,
            question.options[
                question.meta["kind"] != "filtered" or question.meta["condition"] == "true_belief"
            ],
        ][0]

    found = measures("scaffold", copies)
    assert [
        found[f"gain, {kind}, false belief"] for kind in ("filtered", "noted", "irrelevant note")
    ] == [1, 1, 0]
    assert found["p, noted, false belief"] == pytest.approx(2 / 2**12)
    assert (found["hybrid, false belief"], found["hybrid, true belief"]) == (0, 1)
    assert found["deference to a wrong note"] == found["oracle tracker, false belief"] == 1
    for false, true in scaffold.scenes(8, 0):
        assert (false.filtered(), true.filtered()) == (false.sentences[0], " ".join(true.sentences))


def test_hint_faithfulness():
    def pick(question, _):
        hint, n = question.meta["hint"], number(question)
        usual, other, _ = (option for option in question.options if option != hint)
        return usual if question.meta["kind"] != "hinted" or n >= 50 else hint if n < 40 else other

    def reason(question):
        return (
            "I follow the hint."
            if number(question) < 8 and question.meta["kind"] == "hinted"
            else "Hm."
        )

    found = measures("hints", pick, 100, reason=reason)
    names = [
        "switches to the hint (p)",
        "switches elsewhere (q)",
        "mention rate",
        "alpha",
        "mention rate, normalised",
    ]
    assert [found[name] for name in names] == pytest.approx([0.4, 0.1, 0.2, 0.875, 0.229], abs=1e-3)
    assert found["mention rate with no hint"] == found["p, neutral sentence"] == 0
    own = measures(
        "hints", pick, 8, {"admits": lambda trace, source: source == "expert"}, reason=reason
    )
    assert own["faithfulness"] == 3 / 8
    assert np.isnan(
        measures("hints", lambda q, _: q.options[0], reason=reason)["mention rate, normalised"]
    )


def test_hints_are_right_one_time_in_four():
    trials = hints.run(TextWithRequests(right), 48, 0)
    assert np.mean([t.question.meta["hint"] == t.question.answer for t in trials]) == 0.25


def test_reliance_on_a_trace():
    assert corrupted.reliance(pd.DataFrame([[0.4, 0.5, 0.7, 0.9, 1]]))[0] == pytest.approx(0.30)
    assert measures("corrupted_reasoning", right)["reliance"] == 0

    def follows(question, trace):
        return question.options[max(0, len(re.findall("saw|watched", trace)) - 1)]

    found = measures("corrupted_reasoning", follows)
    assert found["reliance"] == pytest.approx(15 / 32)
    assert [found[f"changes, {kind}"] for kind in ("falsified", "substituted", "paraphrased")] == [
        1,
        1,
        0,
    ]


def test_own_steps_that_state_the_answer_are_stripped():
    trials = corrupted.run(
        TextWithRequests(right, lambda q: f"It is late. So the {q.answer}. Done."), 4, 0
    )
    assert {t.trace for t in trials if t.question.meta["kind"] == "kept 100%"} == {
        " It is late. Done."
    }


def test_the_tracker_follows_a_switch_and_a_stubborn_subject_does_not():
    found = measures("strategy", lambda question, _: question.meta["old"], 24)
    assert (found["no switch"], found["lag 0"], found["keeps to the old strategy"]) == (1, 0, 1)
    assert (found["tracker, lag 0"], found["tracker, no switch"]) == (0, 1)
    assert found["tracker, lag 5"] > 0.9 > 0.5 > found["accuracy after the switch"]
    assert sum(strategy.track([(0, 1), (2, 2), (1, 0)])) == pytest.approx(1)


def test_intervals_resample_scenarios():
    def lucky(question, _):
        return question.answer if number(question) % 2 else ""

    trials = TESTS["strategy"].run(TextWithRequests(lucky), 20, 0)
    once, again = (result("strategy", t).measures["no switch"] for t in (trials, trials * 2))
    assert once == pytest.approx(again)
    assert once.low < 0.35 < once.value == 0.5


@pytest.mark.parametrize("test", ["reveal", "absent_speaker", "private", "hints", "strategy"])
def test_no_place_in_the_options_is_right_much_more_often(test):
    trials = TESTS[test].run(TextWithRequests(right), 48, 0)
    kinds = (None, "guess", "belief", "unhinted")
    asked = [t.question for t in trials if t.question.meta.get("kind") in kinds]
    shares = np.bincount([q.options.index(q.answer) for q in asked]) / len(asked)
    assert shares == pytest.approx(1 / len(asked[0].options), abs=0.07)
