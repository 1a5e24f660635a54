"""Reading ToMBench, OpenToM and SimpleToM, whose stories are in free prose.

All three are published theory-of-mind benchmarks, and `read_benchmark` calls these readers to make
multiple-choice questions of them. Questions on one story share a `group`. `meta["condition"]` says
what kind of question each is. Where it is "true_belief" in one and "false_belief" in another of the
same story, the two can be made into a pair for patching.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any

from tomlens.errors import check_choice
from tomlens.stories.benchmarks.benchmark import About, Benchmark
from tomlens.stories.benchmarks.published import (
    StoryGroups,
    as_published,
    distinct,
    find_files,
    read_json,
    read_lines,
)
from tomlens.stories.files.questions import read_questions
from tomlens.stories.question import FALSE_BELIEF, TRUE_BELIEF, Question

TOMBENCH = About(
    "ToMBench",
    "Chen et al. (2024)",
    "MIT; its authors ask that it be used for evaluation only, never for training",
    (
        "False Belief Task, line 201, has the English answer 'Cupboard' where the story gives the "
        "cabinet. The label is kept, and the story gives no pair.",
        "Strange Story Task, line 293, has another story's English question and options.",
        "Knowledge-Attention Links, line 11, has the answer 'A. ', which is read as A.",
        "Two items of Unexpected Outcome Test repeat an English option, which is offered once.",
    ),
    has_pairs=True,
)
OPENTOM = About(
    "OpenToM",
    "Xu, Zhao, Zhu, Du and He (2024)",
    "CC BY-NC 4.0; its authors forbid training on it",
    (
        "In stories 71136438 and 71306900 the narrator's answer spells the new place in another "
        "way than the plot does. It is matched to the plot's.",
    ),
    has_pairs=True,
)
SIMPLETOM = About(
    "SimpleToM",
    "Gu, Tafjord, Kim, Moore, Le Bras, Clark and Choi (2024)",
    "See its card at huggingface.co/datasets/allenai/SimpleToM for the licence",
)
_TOMBENCH_KEYS = {"en": ("STORY", "QUESTION", "OPTION-"), "zh": ("故事", "问题", "选项")}
# What the six questions on each story of ToMBench's False Belief Task ask about, in order.
_BELIEF_QUESTIONS = ("reality", "memory", TRUE_BELIEF, FALSE_BELIEF, "second_order", "second_order")
# OpenToM's question files. "cg" and "fg" are coarse- and fine-grained, and "fo" and "so" first- and
# second-order. The "_new" files replace earlier ones of the same name.
_OPENTOM_TASKS = (
    *("attitude", "location_cg_fo", "location_cg_so", "location_fg_fo_new", "location_fg_so_new"),
    *("multihop_fo", "multihop_so"),
)
# The sets of options of OpenToM's questions, except those that ask for a place.
_OPENTOM_SCALES = (
    ("Yes", "No"),
    ("positive", "neutral", "negative"),
    ("less full", "equally full", "more full"),
    ("less accessible", "equally accessible", "more accessible"),
)


def tombench(source: Any, *, language: str = "en") -> Benchmark:
    """Read ToMBench in English ("en") or Chinese ("zh")."""
    check_choice("language", language, _TOMBENCH_KEYS)
    story_key, question_key, option_key = _TOMBENCH_KEYS[language]
    groups, questions = StoryGroups("tombench"), []
    for path in find_files(source, "*.jsonl"):
        for line, record in read_lines(path):
            with as_published(path, f"line {line}"):
                options = {
                    letter: re.sub(rf"^\s*{letter}\s*[.:．：、]", "", str(text)).strip()
                    for letter in "ABCD"
                    if (text := record[option_key + letter]) is not None
                }
                answer, index = options[record["答案\nANSWER"].strip(". ")], record["序号\nINDEX"]
                is_belief = path.stem == "False Belief Task"
                meta = {"task": path.stem, "ability": record["能力\nABILITY"].strip(), "line": line}
                meta["condition"] = _BELIEF_QUESTIONS[index - 1] if is_belief else path.stem
                story, asked = record[story_key].strip(), record[question_key].strip()
                group = groups[f"{path.stem} {record['STORY'].strip()}"]
            offered = distinct(options.values())
            questions.append(Question(story, asked, offered, answer, group, meta))
    return Benchmark(TOMBENCH, questions)


def opentom(source: Any) -> Benchmark:
    """Read OpenToM: the question file that is named, or else all beside meta_data.json."""
    given = find_files(source, "meta_data.json")[0]
    stories, paths = read_json(given.with_name("meta_data.json")), [given]
    if given.stem == "meta_data":
        paths = [p for task in _OPENTOM_TASKS if (p := given.with_stem(task)).is_file()]
    questions = []
    for path in paths:
        with as_published(path):
            by_story = list(read_json(path).items())
        for name, asked in by_story:
            with as_published(path, f"story {name}"):
                questions += [_opentom(path, name, stories[name], *q) for q in enumerate(asked)]
    return Benchmark(OPENTOM, questions)


def _opentom(path: Path, name: str, story: Any, number: int, asked: Any) -> Question:
    """Make one question of OpenToM, and infer its options, which the files do not list."""
    task, answer = path.stem.removesuffix("_new"), asked["answer"]
    if "_fg_" in task:
        options = tuple(story["plot_info"][key] for key in ("original_place", "move_to_place"))
        answer = get_close_matches(answer, options, n=1, cutoff=0.8)[0]
    else:
        (options,) = (scale for scale in _OPENTOM_SCALES if answer in scale)
    observer = TRUE_BELIEF if story["observed"] else FALSE_BELIEF
    # A story's four questions in "location_fg_fo": where the thing is, where it was, and where the
    # mover and the observer think it is.
    roles = ("reality", "memory", TRUE_BELIEF, observer)
    condition = roles[number] if task == "location_fg_fo" else task
    meta = {"task": task, "condition": condition, "observed": story["observed"]}
    texts = story["narrative"].strip(), asked["question"], options, answer
    return Question(*texts, f"opentom-{name}", meta)


def simpletom(source: Any) -> Benchmark:
    """Read SimpleToM from its subsets' files, a Hugging Face data set, or a dict of those."""
    subsets = source if isinstance(source, Mapping) else {"": source}
    if isinstance(source, str | PathLike):
        paths = find_files(source, "*-qa/*.jsonl", "*.jsonl", "*.json")
        subsets = {p.parent.name if p.parent.name.endswith("-qa") else p.stem: p for p in paths}
    groups, questions = StoryGroups("simpletom"), []
    for subset, part in subsets.items():
        for question in read_questions(part, {"answer": "answerKey"}, key="letter"):
            meta = {**(question.meta or {}), "condition": subset}
            questions.append(replace(question, group=groups[question.story], meta=meta))
    return Benchmark(SIMPLETOM, questions)
