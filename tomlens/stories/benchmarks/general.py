"""Readers for general benchmarks: BLiMP, MMLU, CoLA, MRPC, QNLI and SNLI.

Each turns the published files into multiple-choice questions. They test language and knowledge,
and so show whether an edit to a model, such as an ablation, harms more than theory of mind.

BLiMP and CoLA test grammar, MMLU knowledge, MRPC paraphrase, and QNLI and SNLI inference.
`read_benchmark` in `catalogue.py` calls these readers.
"""

from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from tomlens.errors import check_choice, counted, warn
from tomlens.stories.benchmarks.benchmark import About, Benchmark
from tomlens.stories.benchmarks.published import as_published, distinct, find_files, read_lines
from tomlens.stories.files.questions import read_questions
from tomlens.stories.files.sources import load_rows
from tomlens.stories.question import Question

BLIMP = About(
    "BLiMP",
    "Warstadt, Parrish, Liu, Mohananey, Peng, Wang and Bowman (2020)",
    "CC BY 4.0",
    ("In 7 of the 67,000 pairs the two sentences are the same. They are left out.",),
)
MMLU = About("MMLU", "Hendrycks, Burns, Basart, Zou, Mazeika, Song and Steinhardt (2021)", "MIT")


def blimp(source: Any) -> Benchmark:
    """Read BLiMP, as questions whose two options are a grammatical and an ungrammatical sentence.

    The story and the stem (the text that the options continue) are empty. So `tomlens.evaluate`
    with method="text" scores each sentence on its own.
    """
    questions, same = [], []
    for path in find_files(source, "*.jsonl"):
        for line, record in read_lines(path):
            with as_published(path, f"line {line}"):
                options = record["sentence_good"], record["sentence_bad"]
                meta = {key: record[key] for key in ("field", "linguistics_term")}
                meta["condition"], group = record["UID"], f"{record['UID']}-{record['pairID']}"
            asked = "Which sentence is grammatical?"
            if options[0] == options[1]:
                same.append(group)
            else:
                questions.append(Question("", asked, options, options[0], group, meta, stem=""))
    if same:
        warn(f"BLiMP: {counted(len(same), 'pair')} of equal sentences left out, such as {same[0]}.")
    return Benchmark(BLIMP, questions)


def mmlu(source: Any, *, split: str = "test") -> Benchmark:
    """Read one split of MMLU. A question's subject is stored as `meta["condition"]`."""
    check_choice("split", split, ("dev", "val", "test"))
    questions = []
    for path in find_files(source, f"*_{split}.csv"):
        subject = path.stem.rpartition("_")[0] or path.stem
        rows = load_rows(path, lambda _: [], {"header": ["question", *"abcd", "answer"]})
        for number, row in enumerate(rows):
            options = {letter: row.text(letter, needed=True) for letter in "abcd"}
            if (letter := row.text("answer").lower()) not in options:
                raise row.error("answer", f"{letter!r} is not A, B, C or D. Get the file again.")
            texts = row.text("question", needed=True), distinct(options.values()), options[letter]
            questions.append(Question("", *texts, f"{subject}-{number}", {"condition": subject}))
    return Benchmark(MMLU, questions)


@dataclass(frozen=True)
class GlueReader:
    """Reads a sentence-classification set in the style of GLUE, as multiple-choice questions.

    Attributes:
        about: The description of the set.
        files: The patterns of its files' names, with {} for the split.
        columns: The published file's column of labels, and then its columns of text.
        on_hub: The same columns in the copy on Hugging Face.
        question: The question, with {} for each column of text.
        choices: The option that each label stands for.
        header: The names of the columns, if the file has no header.
    """

    about: About
    files: tuple[str, ...]
    columns: tuple[str, ...]
    on_hub: tuple[str, ...]
    question: str
    choices: dict[str, str | None]
    header: tuple[str, ...] | None = None

    def __call__(self, source: Any, *, split: str = "dev") -> Benchmark:
        check_choice("split", split, ("train", "dev", "test"))
        parts, (label, *texts) = [source], self.on_hub
        if isinstance(source, str | PathLike):
            parts = find_files(source, *(name.format(split) for name in self.files))
            if parts[0].suffix != ".parquet":
                label, *texts = self.columns
        template = self.question.format(*(f"{{{column}}}" for column in texts))
        options: dict[str, Any] = {"choices": self.choices, "header": self.header, "quoted": False}
        read = []
        for part in parts:
            read += read_questions(part, {"answer": label}, question=template, **options)
        name = self.about.title.lower()
        return Benchmark(self.about, (replace(q, group=f"{name}-{n}") for n, q in enumerate(read)))


COLA = GlueReader(
    About(
        "CoLA",
        "Warstadt, Singh and Bowman (2019)",
        "The sentences remain their publishers' copyright",
    ),
    ("{}.tsv", "raw/*_domain_{}.tsv", "*_domain_{}.tsv"),
    ("label", "sentence"),
    ("label", "sentence"),
    "Sentence: {}\nIs this sentence acceptable English?",
    {"1": "yes", "0": "no", "acceptable": "yes", "unacceptable": "no"},
    header=("source", "label", "mark", "sentence"),
)
MRPC = GlueReader(
    About("MRPC", "Dolan and Brockett (2005)", "Under Microsoft Research's terms"),
    ("{}.tsv", "msr_paraphrase_{}.txt"),
    ("Quality", "#1 String", "#2 String"),
    ("label", "sentence1", "sentence2"),
    "First: {}\nSecond: {}\nDo the two sentences say the same?",
    {"1": "yes", "0": "no", "equivalent": "yes", "not_equivalent": "no"},
)
QNLI = GlueReader(
    About("QNLI", "Wang et al. (2018), from SQuAD", "CC BY-SA 4.0"),
    ("{}.tsv",),
    ("label", "question", "sentence"),
    ("label", "question", "sentence"),
    "{}\nSentence: {}\nDoes the sentence answer that question?",
    {"entailment": "yes", "not_entailment": "no"},
)
SNLI = GlueReader(
    About("SNLI", "Bowman, Angeli, Potts and Manning (2015)", "CC BY-SA 4.0"),
    ("snli_1.0_{}.jsonl", "snli_1.0_{}.txt", "{}.tsv"),
    ("gold_label", "sentence1", "sentence2"),
    ("label", "premise", "hypothesis"),
    "First: {}\nSecond: {}\nIf the first sentence is true, is the second?",
    # Items on which the labellers did not agree have no label.
    {"entailment": "yes", "neutral": "maybe", "contradiction": "no", "-": None, "": None},
)
