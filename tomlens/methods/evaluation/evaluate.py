"""`evaluate`: a model's accuracy on pairs and their controls, or on multiple-choice questions.

A *pair* is a clean prompt, after which its `answer` is right, and a corrupt one, after which its
`foil` is. A *control* is a variant of a pair, such as one that a model using a shortcut gets wrong.
Pairs that tell versions of one story form a *scenario*, also called a group. Questions are handed
on to `questions.py`, which asks each in every *rotation*, so that each option takes each letter.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np

from tomlens.edits.base import Edits
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.run.scoring import score_pairs, unedited_data
from tomlens.engine.runners.jobs import Scores
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError, naming
from tomlens.methods.evaluation.questions import MAX_NEW_TOKENS, QuestionScorer
from tomlens.methods.evaluation.results.evaluation import Evaluation, EvaluationArguments
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair, check_pairs
from tomlens.stories.question import INSTRUCTION, Question
from tomlens.stories.views import check_stimuli


@public_method()
def evaluate(
    model: Model,
    items: Iterable[Pair] | Iterable[Question],
    *,
    method: str = "likelihood",
    instruction: str = INSTRUCTION,
    max_new_tokens: int = MAX_NEW_TOKENS,
    controls: Mapping[str, Iterable[Pair]] | Literal[False] | None = None,
    **options: Unpack[RunOptions],
) -> Any:
    """Measure whether the model can do a task, and whether it does so for the right reason.

    Args:
        model: The model, as `tomlens.load_model` returns it.
        items: Pairs of prompts, or multiple-choice questions.
        method: For questions. "likelihood" takes the most probable letter, and "generation" reads a
            greedy reply, both in every rotation of the options. "text" lists no options, and takes
            the one whose words have the highest mean log-probability.
        instruction: For questions: the text that opens a prompt which lists options.
        max_new_tokens: For `method="generation"`: the greatest length of a reply.
        controls: For pairs: your own sets of control pairs, by name. They run beside the controls
            that the pairs carry, and replace those of the same name. False runs no controls.
        **options: The common arguments: see `tomlens.RunOptions`. `metric` is for pairs, and sets
            the unit of the gap between clean and corrupt. Right and wrong always go by log
            p(answer) against log p(foil), over equally many words of both.

    Returns:
        For pairs, an `Evaluation` with a `.verdict`. For questions, `Answers` with `.rates`.

    Examples:
        >>> tomlens.evaluate(model, pairs, controls=False).accuracy["both"].value
        1.0
        >>> tomlens.evaluate(model, tomlens.stories.questions(pairs)).rates["false_belief"].value
        1.0
    """
    stimuli = check_stimuli(items)
    are_questions = isinstance(stimuli[0], Question)
    if are_questions and (controls or options["metric"] != "logit_diff"):
        raise TomlensError("controls and metric are for pairs. Leave them out for questions.")
    defaults = "likelihood", INSTRUCTION, MAX_NEW_TOKENS
    if not are_questions and (method, instruction, max_new_tokens) != defaults:
        raise TomlensError(
            "method, instruction and max_new_tokens are for questions. Give "
            "tomlens.stories.questions(pairs)."
        )
    experiment = Experiment(model, **options)
    if are_questions:
        scorer = QuestionScorer(experiment, stimuli, method, instruction, max_new_tokens)
        return scorer.score([Edits()], "evaluate").issue_warnings()
    encoded, named = experiment.encode(stimuli), {}
    for name, given in _controls(stimuli, controls).items():
        with naming(f"Control {name!r}"):
            checked = check_pairs(given)
            named[name] = checked, experiment.encode(checked)

    scores, *of_controls = _score_together(experiment, [(stimuli, encoded), *named.values()])
    parts = {
        name: Evaluation(unedited_data(checked, found), checked, experiment.record(checked, {}))
        for (name, (checked, _)), found in zip(named.items(), of_controls, strict=True)
    }
    record = experiment.record(stimuli, EvaluationArguments(controls=list(named)))
    return Evaluation(unedited_data(stimuli, scores), stimuli, record, parts)


def _score_together(
    experiment: Experiment, sets: list[tuple[list[Pair], list[TokenPair]]]
) -> list[Scores]:
    """Score several sets of pairs in one run, and return the scores of each set.

    The pairs are run in order of scenario, because a pair and its controls mostly begin with the
    same text, which is then computed once.
    """
    places: dict[str, int] = {}
    groups = (group for pairs, _ in sets for group in group_labels(pairs))
    order = np.argsort([places.setdefault(group, len(places)) for group in groups], kind="stable")
    encoded = [pair for _, tokens in sets for pair in tokens]
    scores = score_pairs(experiment, "evaluate", [encoded[n] for n in order], with_mass=True)
    ends = np.cumsum([len(pairs) for pairs, _ in sets[:-1]], dtype=int)
    return np.split(scores[np.argsort(order)], ends)


def _controls(
    pairs: list[Pair], given: Mapping[str, Iterable[Pair]] | Literal[False] | None
) -> dict[str, Iterable[Pair]]:
    """The control pairs by name: those that the pairs carry, and then the user's own."""
    if given is False:
        return {}
    is_named = isinstance(given, Mapping) and all(isinstance(name, str) for name in given)
    if given is not None and not is_named:
        raise TomlensError("controls must be a dict from names to lists of pairs, or False.")
    carried = defaultdict(list)
    for pair, group in zip(pairs, group_labels(pairs), strict=True):
        for name, control in (pair.controls or {}).items():
            is_ungrouped = isinstance(control, Pair) and control.group is None
            carried[name].append(replace(control, group=group) if is_ungrouped else control)
    return {**carried, **(given or {})}
