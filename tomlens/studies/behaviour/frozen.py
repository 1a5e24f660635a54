"""`behaviour.freeze_reasoning` makes a model's chain of thought a fixed part of each prompt.

Patching needs fixed text. So the reasoning, called a *trace*, is generated once and inserted into
the clean and the corrupt prompt of each pair. There it is a new *span*, a named range of the
prompt, whose tokens can be patched like any others. So is each of its sentences.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, check_choice, check_count, counted, warn
from tomlens.stories.conversation import Conversation, Text, matched_turns
from tomlens.stories.items import name_item
from tomlens.stories.pair import Pair, Range, check_pairs, span_ranges
from tomlens.stories.question import CONCLUDE, Question, last_sentence, pose_reasoning
from tomlens.stories.replies import close_thinking
from tomlens.stories.sentences import SENTENCE
from tomlens.studies.behaviour.subject import ModelSubject


@public_method(without=["metric", "seed"])
def freeze_reasoning(
    model: Model,
    pairs: Iterable[Pair],
    budget: int = 80,
    *,
    source: str = "own",
    **options: Unpack[RunOptions],
) -> list[Pair]:
    """Insert the model's greedy reasoning before the last sentence of each pair's prompts.

    In a conversation it begins the assistant's last turn. If a chat template is used, the returned
    prompts are strings that contain it. So patch them with no `format`.

    Args:
        model: The model that reasons.
        pairs: Pairs whose prompts are a story and then a sentence to finish.
        budget: The most tokens of reasoning. There is a warning if any is cut off by it.
        source: "own" gives each prompt its own reasoning. "clean" or "corrupt" gives both prompts
            the reasoning on that one. The two then stay aligned, and any difference between their
            answers cannot come from the words of the reasoning.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        The pairs, without their controls. The reasoning is the span "reasoning", and its sentences
        are "reasoning 1", "reasoning 2" and so on. Where one prompt's has more sentences than the
        other's, its last span takes the rest. `meta["reasoning_cut"]` says whether it was cut off.

    Examples:
        >>> pairs = tomlens.stories.false_belief(2)
        >>> frozen = tomlens.behaviour.freeze_reasoning(model, pairs, budget=4)
        >>> {"reasoning", "reasoning 1"} <= set(frozen[0].spans)
        True
    """
    listed = check_pairs(pairs)
    check_count("budget", budget)
    check_choice("source", source, ("own", "clean", "corrupt"))
    experiment = Experiment(model, **options)
    asked = [_questions(index, pair) for index, pair in enumerate(listed)]
    sides = {"own": (0, 1), "clean": (0, 0), "corrupt": (1, 1)}[source]
    experiment.encoder.pairs(listed, with_answers=False)  # refuses a span that has no tokens
    subject = ModelSubject(experiment, budget)
    traces = subject.think([of[side] for of in asked for side in sides])

    frozen = []
    for index, (pair, questions) in enumerate(zip(listed, asked, strict=True)):
        own = slice(2 * index, 2 * index + 2)
        meta = {**(pair.meta or {}), "reasoning_cut": any(subject.cut[own])}
        made = _with_reasoning(experiment, pair, questions, traces[own])
        frozen.append(replace(made, meta=meta, controls=None))
    if cut := [index for index, pair in enumerate(frozen) if (pair.meta or {})["reasoning_cut"]]:
        warn(
            f"The reasoning was cut off at the budget of {counted(budget, 'token')} in {len(cut)} "
            f"of {counted(len(listed), 'pair')}, such as {name_item(cut[0], listed[cut[0]])}. "
            "Raise budget to let it finish. meta['reasoning_cut'] marks those pairs."
        )
    return frozen


def _questions(index: int, pair: Pair) -> list[Question]:
    """Turn a pair's two prompts into questions that ask how their last sentence ends."""
    for name in pair.spans or {}:
        if name.rstrip(" 0123456789") == "reasoning":
            raise TomlensError(f"{name_item(index, pair)} has a span {name!r} already. Rename it.")
    questions = []
    for story, stem in map(_story_and_stem, (pair.clean, pair.corrupt)):
        if not story:
            raise TomlensError(
                f"{name_item(index, pair)} is one sentence. Give a story, then one to finish."
            )
        asked = f"How does this end: '{' '.join(stem.split())} ...'?" if stem.strip() else ""
        options = str(pair.answer), str(pair.foil)
        questions.append(Question(story, asked, options, options[0], stem=stem))
    return questions


def _story_and_stem(prompt: Text) -> tuple[Text, str]:
    """Cut a prompt where the reasoning goes: before its last sentence, or before its open turn."""
    if not isinstance(prompt, Conversation):
        cut = last_sentence(prompt)
        return prompt[:cut].rstrip(" "), prompt[cut:]
    return (prompt[:-1], prompt[-1]["content"]) if prompt.is_open else (prompt, "")


def _with_reasoning(
    experiment: Experiment, pair: Pair, questions: list[Question], traces: list[str]
) -> Pair:
    """Return a pair with a trace in each prompt, and with spans for the traces' sentences."""
    old = matched_turns(pair.clean, pair.corrupt) | span_ranges(pair)
    texts, spans, sentences = [], [], []
    for side, prompt in enumerate((pair.clean, pair.corrupt)):
        ranges = {name: both[side] for name, both in old.items()}
        text, moved = _insert(experiment, str(prompt), ranges, questions[side], traces[side])
        texts.append(text)
        spans.append(moved)
        sentences.append(_sentences(text, *moved["reasoning"]))
    count = min(map(len, sentences))
    for moved, found in zip(spans, sentences, strict=True):
        found[count - 1 :] = [(found[count - 1][0], found[-1][1])]
        moved |= {f"reasoning {number}": where for number, where in enumerate(found, start=1)}
    both = {name: (spans[0][name], spans[1][name]) for name in spans[0] if name in spans[1]}
    return replace(pair, clean=texts[0], corrupt=texts[1], spans=both)


def _insert(
    experiment: Experiment, original: str, spans: dict[str, Range], question: Question, trace: str
) -> tuple[str, dict[str, Range]]:
    """Return a prompt with the reasoning `trace` in it, and its spans' new character ranges."""
    encoder = experiment.encoder
    trace = trace if trace.strip() else " ..."
    opening = encoder.render.opening(question.story)
    prompt, reply = pose_reasoning(question, encoder.format.chat, trace, opening)
    rendered = encoder.render(prompt, reply, is_scored=True, is_trace=True)
    # The stem, which begins at `cut`, ends both texts. The template may have moved all before it.
    text, cut = rendered.text, len(original) - len(question.stem or "")
    growth, moved = len(text) - len(original), dict[str, Range]()
    for name, (start, end) in spans.items():
        parts = rendered.locate(start, min(end, cut))
        parts += [(max(start, cut) + growth, end + growth)] if end > cut else []
        moved |= {name: (parts[0][0], parts[-1][1])} if parts else {}
    start = text.rindex(f"{trace.rstrip()}{close_thinking(opening + trace)}{CONCLUDE}")
    return text, moved | {"reasoning": (start, start + len(trace.rstrip()))}


def _sentences(text: str, start: int, end: int) -> list[Range]:
    """Return the sentences in a range of a text. A list's number joins the sentence after it."""
    found: list[Range] = []
    for sentence in SENTENCE.finditer(text, start, end):
        is_joined = found and not any(map(str.isalpha, text[slice(*found[-1])]))
        found.append((found.pop()[0] if is_joined else sentence.start(), sentence.end()))
    return found
