"""`evaluate_steering`: tune on select, report on test, beside random directions."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, Unpack

import numpy as np

from tomlens.edits.base import Edits, Scope
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import (
    TomlensError,
    as_list,
    check_choice,
    check_count,
    check_number,
    naming,
    warn,
)
from tomlens.methods.evaluation.perplexity import PerplexityScorer
from tomlens.methods.evaluation.questions import QuestionScorer
from tomlens.methods.evaluation.results.answers import Answers
from tomlens.methods.probes import steering as probe_steering
from tomlens.methods.probes.apply import probing_experiment
from tomlens.methods.probes.overlap import group_splits, held_out
from tomlens.methods.probes.result import Probes
from tomlens.methods.probes.steering import RANDOM, VARIANTS
from tomlens.stories.neutral import NEUTRAL_TEXTS
from tomlens.stories.question import INSTRUCTION, Question, check_questions
from tomlens.stories.statement import Label, Statement
from tomlens.studies.belief_steering.result import GENERATION, SELECT, UNSTEERED, SteeringStudy

# The variant of probes on a label of the user's own.
OWN = "probe"
DEFAULT_KS, DEFAULT_ALPHAS = (4, 16), (2, 5, 10, 20)


class _Setting(NamedTuple):
    variant: str
    k: int = 0
    alpha: float = 0.0
    draw: int = 0


@public_method(without=["metric", "format", "seed"])
def evaluate_steering(
    model: Model,
    probes: Probes,
    questions: Iterable[Question],
    *,
    k: int | Iterable[int] | None = None,
    alpha: float | Iterable[float] = DEFAULT_ALPHAS,
    variants: str | Iterable[str] | None = None,
    toward: Label | None = None,
    n_random: int = 5,
    generation: bool = False,
    others: Mapping[str, Iterable[Question] | tuple[Iterable[Question], Probes]] | None = None,
    neutral: Iterable[str] = NEUTRAL_TEXTS,
    instruction: str = INSTRUCTION,
    **options: Unpack[RunOptions],
) -> SteeringStudy:
    """Does steering with these probes change answers more than random directions do?

    Questions on the probes' select scenarios choose k and alpha, and those on new scenarios test
    them. The prompt format and the seed are the probes'.

    Args:
        k: With `alpha`, the grid. By default 4 and 16, as far as there are that many heads.
        variants: Each is tuned. The first is the one under study; by default "joint", then
            "protagonist" and "minus_oracle", or "probe" for a label of your own.
        toward: The class that the variant "probe" pushes towards; by default 1.
        n_random: How many draws of random directions, on the same heads.
        generation: Also test by generated replies, which is slower.
        others: More sets of questions by name, for transfer or for side effects. Give
            `(questions, apply_probes(...))` to take sigma from that task's statements.
        neutral: Texts on which to measure perplexity.
        edits: Edits that hold in every run, the unsteered one too.
    """
    experiment = probing_experiment(model, probes, options)
    check_count("n_random", n_random)
    check_choice("generation", generation, (False, True))
    variants = _variants(probes, OWN if toward is not None and variants is None else variants)
    if toward is not None and OWN not in variants:
        warn(f"toward belongs to the variant {OWN!r}, which is not among these. It is not used.")
    grid = _grid(probes, k, alpha)
    steerer = _Steerer(probes, variants[0], toward, experiment.seed)
    for variant in variants:
        steerer.make(_Setting(variant, *grid[-1]))

    by_split = _split(probes, questions, "The questions", ("select", "test"))
    select, test = (
        QuestionScorer(experiment, by_split[s], "likelihood", instruction)
        for s in ("select", "test")
    )
    exams, counts = _other_exams(experiment, steerer, others, instruction)
    if generation:
        exams = {
            GENERATION: (
                QuestionScorer(experiment, test.questions, "generation", instruction),
                steerer,
            )
        } | exams
    reading = PerplexityScorer(experiment, neutral)

    tried = [_Setting(variant, *dose) for variant in variants for dose in grid]
    parts = {SELECT: steerer.run(select, [_Setting(UNSTEERED), *tried], "tune")}
    tuned = [_best(parts[SELECT], tried, variant) for variant in variants]
    randoms = [_Setting(RANDOM, *tuned[0][1:3], draw) for draw in range(n_random)]
    reported = [_Setting(UNSTEERED), *tuned, *randoms]
    doses = [_Setting(variants[0], *dose) for dose in grid]
    doses += [_Setting(RANDOM, *dose, draw) for dose in grid for draw in range(n_random)]
    main = steerer.run(test, list(dict.fromkeys(reported + doses)), "test")

    brief = [_Setting(UNSTEERED), tuned[0], *randoms]
    for name, (scorer, its_steerer) in exams.items():
        parts[name] = its_steerer.run(scorer, reported if name == GENERATION else brief, name)
    data = main.data.merge(reading.read([steerer.make(setting) for setting in brief]))

    arguments: dict[str, Any] = {
        "grid": list(map(list, grid)),
        "variants": variants,
        "n_random": int(n_random),
    }
    arguments["toward"] = probes.classes[probes.class_number(toward)] if OWN in variants else None
    record = experiment.record(test.questions, {**main.record["arguments"], **arguments})
    record["tuned"] = {s.variant: {"k": s.k, "alpha": s.alpha} for s in tuned}
    record["probes"] = {name: probes.record[name] for name in ("stimuli_hash", "arguments")}
    record["questions"] = {"main": {name: len(found) for name, found in by_split.items()}} | counts
    return SteeringStudy(data, test.questions, record, parts).issue_warnings()


class _Steerer(NamedTuple):
    """Random directions go on the heads of the variant under study."""

    probes: Probes
    main: str
    toward: Label | None
    seed: int

    def make(self, setting: _Setting) -> Edits:
        variant, k, alpha, draw = setting
        if variant == UNSTEERED:
            return Edits()
        if variant == OWN:
            return self.probes.steering(k, alpha, toward=self.toward)
        if variant != RANDOM:
            return self.probes.steering(k, alpha, variant)
        ranked = probe_steering.ranked_by(self.probes, self.main)
        return probe_steering.at_random(
            ranked, ranked.ranking(k), alpha, self.seed + draw, Scope("reply")
        )

    def run(self, scorer: QuestionScorer, settings: Sequence[_Setting], label: str) -> Answers:
        coords = dict(zip(_Setting._fields, map(list, zip(*settings, strict=True)), strict=True))
        return scorer.score([self.make(setting) for setting in settings], label, **coords)


def _listed(given: Any, name: str) -> list[Any]:
    if not (values := as_list(given)):
        raise TomlensError(f"{name} is empty. Give at least one value.")
    return values


def _variants(probes: Probes, given: str | Iterable[str] | None) -> list[str]:
    if given is None:
        return [v for v, (target, _) in VARIANTS.items() if target in probes.record["classes"]] or [
            OWN
        ]
    variants = _listed(given, "variants")
    for variant in variants:
        check_choice("variant", variant, [*VARIANTS, OWN])
    return list(dict.fromkeys(variants))


def _grid(probes: Probes, k: Any, alpha: Any) -> list[tuple[int, float]]:
    """Weakest first, which is how ties are settled."""
    ks = [min(one, probes.accuracy.size) for one in DEFAULT_KS] if k is None else _listed(k, "k")
    alphas = _listed(alpha, "alpha")
    for one in ks:
        check_count("k", one)
        probes.ranking(one)
    for one in alphas:
        check_number("alpha", one)
    doses = set(product(map(int, ks), map(float, alphas)))
    return sorted(doses, key=lambda dose: (abs(dose[1]), dose))


def _split(
    probes: Probes, questions: Iterable[Question], what: str, needed: Sequence[str]
) -> dict[str, list[Question]]:
    with naming(what):
        listed = check_questions(questions)
    if "select" in needed:  # these are the probed scenarios, so their groups can be trusted
        known = group_splits(probes)
        splits = [known.get(str(question.group), "test") for question in listed]
    else:
        told = [Statement(f"{q.story}\n{q.question}", {"asked": 1}, q.group) for q in listed]
        splits = held_out(probes, told)
    found: dict[str, list[Question]] = {"fit": [], "select": [], "test": []}
    probed = {str(s.group) for s in probes.statements if s.group is not None}
    used = [
        (s.text, split)
        for s, split in zip(probes.statements, probes.splits, strict=True)
        if split != "test"
    ]
    for question, split in zip(listed, splits, strict=True):
        if split == "test" and str(question.group) not in probed:
            story = question.story.strip()
            split = next((name for text, name in used if story and story in text), "test")
        found[split].append(question)
    for name in needed:
        if not found[name]:
            scenarios = "the probes' select scenarios" if name == "select" else "new scenarios"
            raise TomlensError(
                f"{what} have none on {scenarios}. Give questions on all the scenarios that were "
                "probed, with the statements' groups; to try one steering, use tomlens.evaluate."
            )
    return found


def _other_exams(
    experiment: Experiment, steerer: _Steerer, others: Any, instruction: str
) -> tuple[dict[str, tuple[QuestionScorer, _Steerer]], dict[str, dict[str, int]]]:
    if not isinstance(others, Mapping | None):
        raise TomlensError("others must be a dict from names to lists of questions.")
    exams, counts = {}, {}
    for name, given in (others or {}).items():
        if not isinstance(name, str) or name in SteeringStudy._RESERVED:
            raise TomlensError(f"A set of questions cannot be named {name!r}. Rename it.")
        its_steerer = steerer
        if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Probes):
            given, applied = given
            if not applied.data["weights"].equals(steerer.probes.data["weights"]):
                raise TomlensError(f"The probes of {name!r} must be apply_probes of the main ones.")
            its_steerer = steerer._replace(probes=applied.view(steerer.probes.target))
            its_steerer.make(_Setting(steerer.main, 1, 1.0))
        by_split = _split(steerer.probes, given, f"The questions {name!r}", ["test"])
        with naming(f"The questions {name!r}"):
            exams[name] = (
                QuestionScorer(experiment, by_split["test"], "likelihood", instruction),
                its_steerer,
            )
        counts[name] = {split: len(found) for split, found in by_split.items()}
    return exams, counts


def _best(select: Answers, tried: list[_Setting], variant: str) -> _Setting:
    """By the leading rate, then by the margin of the right answer."""
    rate, margin = (select._measures[name].values.mean(0)[1:] for name in (select._lead, "margin"))
    own = [index for index, setting in enumerate(tried) if setting.variant == variant]
    return tried[max(own, key=lambda index: (np.round(rate[index], 9), np.round(margin[index], 3)))]
