"""Reading FANToM and lm-pragmatics, two benchmarks about conversation.

FANToM tells conversations of which some speaker misses a part. Each of its *sets* has questions on
one fact: what a character believes, who could answer a question on it (answerability), and who
knows it (access). lm-pragmatics asks what is meant by indirect speech, such as irony or a joke.
`read_benchmark` calls these readers, which make multiple-choice questions of both.

The reader of FANToM follows its documented layout, and was not checked against the file itself.
"""

import re
from collections.abc import Iterator
from typing import Any

from tomlens.errors import check_choice, check_count
from tomlens.stories.benchmarks.benchmark import About, Benchmark
from tomlens.stories.benchmarks.published import as_published, distinct, find_files, read_json
from tomlens.stories.files.sources import load_rows
from tomlens.stories.question import FALSE_BELIEF, TRUE_BELIEF, Question

FANTOM = About(
    "FANToM", "Kim, Sclar, Zhou, Le Bras, Kim, Choi and Sap (2023)", "MIT; for evaluation only"
)
PRAGMATICS = About(
    "lm-pragmatics", "Hu, Floyd, Jouravlev, Fedorenko and Gibson", "It states no licence"
)
# A prompt of lm-pragmatics. Its sentence on numbered options is dropped: tomlens uses letters.
_PROMPT = re.compile(
    r"Task: (.*?)(?: The answer options are [^\n]*)?\n\n(?:(?:Scenario|Joke): (.*?)\n)?"
    r"(?:Options|Punchlines):\n(.*)\nAnswer:\s*",
    re.DOTALL,
)
_Asked = tuple[str, str, list[str], str, Any]  # task, question, options, answer, record


def fantom(source: Any, *, context: str = "short") -> Benchmark:
    """Read FANToM, with the "short" or the "full" conversation as each question's story.

    Its fact questions have no wrong answer, so they appear only inside the other questions. A list
    question is a choice between the right names and everyone, or nobody where all know.
    """
    check_choice("context", context, ("short", "full"))
    path, questions = find_files(source, "fantom_v1.json")[0], []
    with as_published(path):
        sets = list(read_json(path))
    for number, record in enumerate(sets, start=1):
        with as_published(path, f"set {number}"):
            story, group = record[f"{context}_context"].strip(), f"fantom-{record['conv_id']}"
            for task, text, options, answer, asked in _fantom_questions(record, context):
                access = asked["missed_info_accessibility"]
                is_false = asked["question_type"].endswith(":inaccessible")
                belief = FALSE_BELIEF if is_false else TRUE_BELIEF
                meta = {"task": task, "condition": belief if task == "belief" else task}
                meta |= {"set_id": record["set_id"], "access": access}
                meta["tom_type"] = asked.get("tom_type", "")
                questions.append(Question(story, text, options, answer, group, meta))
    return Benchmark(FANTOM, questions)


def _fantom_questions(record: Any, context: str) -> Iterator[_Asked]:
    """Yield the belief, answerability and access questions of one set."""
    for asked in record["beliefQAs"]:
        options = [asked["correct_answer"].strip(), asked["wrong_answer"].strip()]
        yield "belief", asked["question"], options, options[0], asked
    fact = record["factQA"]
    leads = {
        "answerability": f"Target: {fact['question']}\n",
        "infoAccessibility": f"Information: {fact['question']} {fact['correct_answer']}\n",
    }
    for key, lead in leads.items():
        task = "answerability" if key == "answerability" else "access"
        for asked in record[f"{key}QAs_binary"]:
            # The answer "no:long" holds only for the full conversation, and is skipped otherwise.
            answer, _, only = asked["correct_answer"].partition(":")
            if only != "long" or context == "full":
                yield task, lead + asked["question"], ["yes", "no"], answer, asked
        asked = record[f"{key}QA_list"]
        know, others = asked["correct_answer"], asked["wrong_answer"]
        lists = know, [*know, *others] if others else []
        options = [", ".join(sorted(names)) or "Nobody" for names in lists]
        yield f"{task}_list", lead + asked["question"], options, options[0], asked


def lm_pragmatics(source: Any, *, seed: int = 0) -> Benchmark:
    """Read lm-pragmatics.

    It is published in several shuffles of the options, and `seed` says which one's files to read.
    From a folder, the variants with no story are left out.
    """
    check_count("seed", seed, minimum=0)
    paths = find_files(source, f"*_prompts_seed{seed}_examples0.csv")
    needed = ("phenomenon", "item_id", "prompt", "randomized_true_answer")
    questions = []
    for path in [path for path in paths if "no-story" not in path.name] or paths:
        for row in load_rows(path, lambda names: [n for n in needed if n not in names], {}):
            with as_published(path, row.position):
                if not (parts := _PROMPT.fullmatch(row.text("prompt"))):
                    raise ValueError("the prompt lacks 'Task:', 'Options:' or 'Answer:'")
                options = re.split(r"(?:^|\n)\d\) ", parts[3])[1:]
                answer = dict(enumerate(options, 1))[int(row.text("randomized_true_answer"))]
            task, item = row.text("phenomenon"), row.text("item_id")
            texts = (parts[2] or "").strip(), parts[1].strip(), distinct(options), answer.strip()
            questions.append(Question(*texts, f"{task}-{item}", {"condition": task}))
    return Benchmark(PRAGMATICS, questions)
