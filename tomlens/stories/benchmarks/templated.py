"""Reading ToMi and Hi-ToM, whose stories are generated from templates, as numbered lines.

In both benchmarks, characters come and go while an object is moved between containers. The *order*
of a question is its depth of belief: 0 asks where the object is, 1 where someone thinks it is, 2
where they think that another thinks it is, and so on. `read_benchmark` calls these readers. They
make multiple-choice questions, whose `meta["condition"]` says whether the belief is true or false.
"""

import re
from pathlib import Path
from typing import Any

from tomlens.errors import TomlensError, check_choice
from tomlens.stories.benchmarks.benchmark import About, Benchmark
from tomlens.stories.benchmarks.published import StoryGroups, as_published, find_files, read_json
from tomlens.stories.files.content import read_text
from tomlens.stories.question import FALSE_BELIEF, TRUE_BELIEF, Question

TOMI = About(
    "ToMi",
    "Le, Boureau and Nickel (2019)",
    "CC BY-NC 4.0",
    (
        "In 140 first_order_1_no_tom test items the agent misses the move, comes back, and is "
        "labelled as knowing it.",
        "story_type does not give the belief: go by condition, which comes from question_type.",
    ),
    has_pairs=True,
)
HITOM = About(
    "Hi-ToM",
    "He, Wu, Jia, Mihalcea, Chen and Deng (2023)",
    "Apache-2.0",
    (
        "The CoTP and VP copies disagree on 138 labels. CoTP, the default, is the one that mostly "
        "agrees with who was in the room.",
        "The labels of sample_id 241, 261, 281, 285, 292 and 296 do not follow from the story; "
        "127, 222, 236 and 238 follow only if coming back into a room reveals the object.",
    ),
)
_NUMBERED = re.compile(r"^\d+ (.*)$", re.MULTILINE)
_QUESTIONS_PER_STORY = 6
_HITOM_META = ("question_order", "story_length", "deception", "sample_id")


def tomi(source: Any, *, split: str = "test") -> Benchmark:
    """Read one split of ToMi. The options are the first and the final container.

    Beside the .txt file of stories there must be its .trace file. That has a line for each
    question, which ends in the type of the question and the type of the story. A type that ends in
    "no_tom" needs no theory of mind, and counts as a true belief.
    """
    check_choice("split", split, ("train", "val", "test"))
    path = find_files(source, f"fb_all_{split}.txt", f"{split}.txt")[0].with_suffix(".txt")
    traces = read_text(path.with_suffix(".trace")).split()
    items = _tomi_items(path)
    if len(items) != len(traces) or len(items) % _QUESTIONS_PER_STORY or not items:
        raise TomlensError(
            f"{str(path)!r} has {len(items)} items and its .trace {len(traces)}. Both must have "
            f"{_QUESTIONS_PER_STORY} for each story: get the two files again."
        )
    questions = []
    for start in range(0, len(items), _QUESTIONS_PER_STORY):
        with as_published(path, f"item {start + 1}"):
            story = slice(start, start + _QUESTIONS_PER_STORY)
            kinds = [trace.split(",")[-2:] for trace in traces[story]]
            answers = {kind: item[2] for (kind, _), item in zip(kinds, items[story], strict=True)}
            options = answers["memory"], answers["reality"]
        group = f"tomi-{start // _QUESTIONS_PER_STORY:04}"
        for (kind, story_type), (text, asked, answer) in zip(kinds, items[story], strict=True):
            belief = TRUE_BELIEF if kind.endswith("no_tom") else FALSE_BELIEF
            conditions = {"first": belief, "second": f"second_order_{belief}"}
            meta = {"condition": conditions.get(kind.split("_")[0], kind), "question_type": kind}
            meta["story_type"] = story_type
            questions.append(Question(text, asked, options, answer, group, meta))
    return Benchmark(TOMI, questions)


def _tomi_items(path: Path) -> list[tuple[str, str, str]]:
    """Return the story, question and answer of each item of a ToMi file."""
    items: list[tuple[str, str, str]] = []
    sentences: list[str] = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            with as_published(path, f"line {number}"):
                count, text = line.strip().split(" ", 1)
                if int(count) != len(sentences) + 1:
                    raise ValueError(f"it should begin with {len(sentences) + 1}")
                asked, *rest = text.split("\t")
            if rest:
                items.append((" ".join(sentences), asked, rest[0]))
            sentences = [] if rest else [*sentences, text.removesuffix(".") + "."]
    return items


def hitom(source: Any, *, prompting: str = "CoTP") -> Benchmark:
    """Read Hi-ToM. A belief is false if its answer differs from the story's answer at order 0.

    Each item is published twice, once for each of the authors' two styles of prompt. `prompting`
    says which copy to read.
    """
    check_choice("prompting", prompting, ("CoTP", "VP"))
    path, groups, questions = find_files(source, "Hi-ToM_data.json")[0], StoryGroups("hitom"), []
    with as_published(path):
        records = [r for r in read_json(path)["data"] if r["prompting_type"] == prompting]
        told = [(" ".join(map(str.strip, _NUMBERED.findall(r["story"]))), r) for r in records]
        reality = {story: r["answer"] for story, r in told if r["question_order"] == 0}
    for story, record in told:
        with as_published(path, f"sample_id {record.get('sample_id')}"):
            belief = TRUE_BELIEF if record["answer"] == reality[story] else FALSE_BELIEF
            meta = {key: record[key] for key in _HITOM_META}
            meta["condition"] = belief if record["question_order"] else "reality"
            options = [choice.split(". ", 1)[1] for choice in record["choices"].split(", ")]
            texts = story, record["question"], options, record["answer"]
            questions.append(Question(*texts, groups[story], meta))
    return Benchmark(HITOM, questions)
