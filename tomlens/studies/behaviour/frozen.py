"""`behaviour.freeze_reasoning` makes a model's chain of thought a fixed part of each prompt.

Patching needs fixed text. So the reasoning, called a *trace*, is generated once and inserted into
the clean and the corrupt prompt of each pair. There it is a new *span*, a named range of the
prompt, whose tokens can be patched like any others.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.stories.items import name_item
from tomlens.stories.pair import Pair, Range, check_pairs, span_ranges
from tomlens.stories.question import Question, last_sentence, pose_reasoning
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

    If a chat template is used, the returned prompts contain it. So patch them with no `format`.

    Args:
        model: The model that reasons.
        pairs: Pairs whose prompts are a story and then a sentence to finish.
        budget: The most tokens of reasoning.
        source: "own" gives each prompt its own reasoning. "clean" or "corrupt" gives both prompts
            the reasoning on that one. The two then stay aligned, and any difference between their
            answers cannot come from the words of the reasoning.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        The pairs, with the reasoning as a new span named "reasoning".

    Examples:
        >>> pairs = tomlens.stories.false_belief(2)
        >>> frozen = tomlens.behaviour.freeze_reasoning(model, pairs, budget=4)
        >>> "reasoning" in frozen[0].spans
        True
    """
    listed = check_pairs(pairs)
    check_count("budget", budget)
    check_choice("source", source, ("own", "clean", "corrupt"))
    experiment = Experiment(model, **options)
    asked = [_questions(index, pair) for index, pair in enumerate(listed)]
    sides = {"own": (0, 1), "clean": (0, 0), "corrupt": (1, 1)}[source]
    traces = iter(ModelSubject(experiment, budget).think([of[s] for of in asked for s in sides]))

    frozen = []
    for pair, questions in zip(listed, asked, strict=True):
        (clean, left), (corrupt, right) = (
            _insert(experiment, pair, side, question, next(traces))
            for side, question in enumerate(questions)
        )
        spans = {name: (left[name], right[name]) for name in left}
        frozen.append(replace(pair, clean=clean, corrupt=corrupt, spans=spans, controls=None))
    return frozen


def _questions(index: int, pair: Pair) -> list[Question]:
    """Turn a pair's two prompts into questions that ask how their last sentence ends."""
    if "reasoning" in (pair.spans or {}):
        raise TomlensError(f"{name_item(index, pair)} has a span 'reasoning' already. Rename it.")
    questions = []
    for text in (pair.clean, pair.corrupt):
        if not (cut := last_sentence(text)):
            raise TomlensError(
                f"{name_item(index, pair)} is one sentence. Give a story, then one to finish."
            )
        story, stem = text[:cut].rstrip(" "), text[cut:]
        asked = f"How does this end: '{' '.join(stem.split())} ...'?"
        questions.append(Question(story, asked, (pair.answer, pair.foil), pair.answer, stem=stem))
    return questions


def _insert(
    experiment: Experiment, pair: Pair, side: int, question: Question, trace: str
) -> tuple[str, dict[str, Range]]:
    """Return one prompt of a pair with the reasoning in it, and its spans' new character ranges.

    `side` is 0 for the clean prompt and 1 for the corrupt one. `trace` is the reasoning's text.
    """
    encoder, original = experiment.encoder, (pair.clean, pair.corrupt)[side]
    trace = trace if trace.strip() else " ..."
    opening = encoder.render.generation_prompt
    prompt, reply = pose_reasoning(question, encoder.format.chat, trace, opening)
    rendered = encoder.render(prompt, reply, is_scored=True, is_trace=True)
    text, shift = rendered.text, rendered.segments[0].shift
    # Text before the last sentence moves by `shift`, and the last sentence by `growth`.
    cut = len(original) - len(question.stem or "")
    growth = len(text) - len(original)
    spans = {}
    for name, ranges in span_ranges(pair).items():
        start, end = ranges[side]
        start += shift if start < cut else growth
        spans[name] = start, end + (shift if end <= cut else growth)
    start = text.rindex(trace.rstrip(), 0, cut + growth)
    return text, spans | {"reasoning": (start, start + len(trace.rstrip()))}
