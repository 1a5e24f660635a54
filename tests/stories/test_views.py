import pytest

from tests.samples import EQUAL
from tomlens import TomlensError, stories
from tomlens.cli.stimuli import GENERATORS
from tomlens.stories.replies import INVALID, parse_reply
from tomlens.stories.statement import label_of


@pytest.mark.parametrize("task", GENERATORS)
def test_each_task_gives_the_four_statements_and_twin_questions(task):
    pairs = GENERATORS[task](8)
    statements, questions = stories.statements(pairs), stories.questions(pairs)
    assert [label_of(s, "joint") for s in statements] == [3, 0, 1, 2] * 8
    assert len({s.text for s in statements}) == 32
    for pair, true, false in zip(pairs, questions[::2], questions[1::2], strict=True):
        assert (true.meta["condition"], false.meta["condition"]) == ("true_belief", "false_belief")
        assert pair.clean.startswith(false.story)
        assert true.answer.endswith(f" {pair.foil}.")
        assert false.answer.endswith(f" {pair.answer}.")
        assert true.group == false.group == pair.group


def test_where_the_protagonist_saw_it_both_views_agree():
    statements = stories.statements(stories.control(stories.false_belief(4), "saw"))
    assert [label_of(s, "joint") for s in statements] == [3, 0] * 8


def test_pairs_that_say_nothing_of_belief_are_refused():
    with pytest.raises(TomlensError, match="side by side"):
        stories.statements(stories.control(stories.false_belief(2), "reality"))


def test_any_pair_becomes_twin_questions_and_statements():
    true, false = stories.questions(EQUAL[:1])
    assert [(q.story, q.answer) for q in (true, false)] == [
        (EQUAL[0].corrupt, "bag"),
        (EQUAL[0].clean, "box"),
    ]
    assert true.group == false.group
    held = [s.text for s in stories.statements(EQUAL[:1]) if s.labels["correct"]]
    assert held == [f"{EQUAL[0].corrupt} bag", f"{EQUAL[0].clean} box"]


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        (" B) x", 1),
        ("a) No. b) is wrong", 0),
        ("Answer: a) ... Answer:b)", 1),
        ("I would pick b) here", 1),
        ("surely THE JAR IS EMPTY", 1),
        ("either a) or b)", INVALID),
        ("no, the jar is empty", INVALID),
        ("nothing (an idea)", INVALID),
        ("", INVALID),
        ("<think>It could be a) No.</think>\n\nb)", 1),
        ("It could be b).</think>a", 0),
        ("<think>b) it is, unless", INVALID),
        ("<|channel|>analysis<|message|>a)<|end|><|channel|>final<|message|>B", 1),
        ("Answer: **B**", 1),
        ("b.", 1),
        ("The answer is (A).", 0),
        ("A jar holds things.", INVALID),
        ("Surely not b) here", INVALID),
        ("A) or B)", INVALID),
        ("It is b), not a).", 1),
        ("Answer: b)\n\nStory: More.\nAnswer: a)", 1),
        ("<thought>a)?</thought>b", 1),
        ("B is correct", 1),
        ("I'd say B.", 1),
        ("Antwort: Ｂ", 1),
        (" b) x\nAnswer:", 1),
    ],
)
def test_how_a_reply_is_read(reply, choice):
    assert parse_reply(reply, ["No.", "The jar is empty."]) == choice
