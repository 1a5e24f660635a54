"""`evaluate_steering`: tune a steering on some scenarios, and test it on others.

A steering adds the directions of belief probes to the k best attention heads, at a strength alpha.
A k with an alpha is a *dose*, and a *variant* says which probe and direction are used (see
`Probes.steering`). The probes have split their *scenarios*, the groups of stories that share a
cast, into "fit", "select" and "test". Doses are tuned on the select scenarios, and tested beside
random directions on scenarios that neither fitted nor tuned anything.
"""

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
from tomlens.methods.probes.apply import probing_experiment
from tomlens.methods.probes.overlap import group_splits, held_out
from tomlens.methods.probes.result import Probes
from tomlens.methods.probes.steering import RANDOM, VARIANTS, probes_for, random_steering
from tomlens.stories.neutral import NEUTRAL_TEXTS
from tomlens.stories.question import INSTRUCTION, Question, check_questions
from tomlens.stories.statement import Label, Statement
from tomlens.studies.belief_steering.result import (
    GENERATION,
    MAIN,
    OWN_TESTS,
    SELECT,
    UNSTEERED,
    SteeringStudy,
    SteeringStudyArguments,
    SteeringStudyRecord,
)

# The variant that steers along the probes as they are, which suits a label of the user's own.
OWN = "probe"
DEFAULT_KS, DEFAULT_ALPHAS = (4, 16), (2, 5, 10, 20)


class _SteerSetting(NamedTuple):
    """One way to run the model: a variant at a dose. `draw` numbers the random directions."""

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
    """Test whether steering with probes changes answers more than random directions do.

    Questions on the probes' select scenarios choose k and alpha, and questions on new scenarios
    test that choice. The prompt format and the seed are those of the probes.

    Args:
        model: The model that the probes were fitted on.
        probes: The result of `probe`.
        questions: Questions on all the scenarios that were probed, with the statements' groups.
        k: The numbers of heads to try. By default 4 and 16, as far as there are that many.
        alpha: The strengths to try, each with every k.
        variants: The variants of `Probes.steering` to tune. The first is the one under study. By
            default "joint", "protagonist" and "minus_oracle", or "probe" for a label of your own.
        toward: The class that the variant "probe" pushes towards; by default 1.
        n_random: How many sets of random directions to draw, on the same heads.
        generation: Also test by generated replies, which is slower.
        others: More sets of questions by name, to measure transfer or side effects. Give
            `(questions, apply_probes(...))` to scale the steering by the spread of activations
            (sigma) on that task's statements.
        neutral: Texts on which to measure perplexity.
        instruction: The text that opens each prompt.
        **options: The common arguments: see `tomlens.RunOptions`. `edits` hold in every run, the
            unsteered one too.

    Returns:
        A `SteeringStudy`, with a `.verdict` and the `.tuned` doses.

    Examples:
        >>> probes = tomlens.probe(model, pairs, method="mean_difference", n_shuffles=1)
        >>> questions = tomlens.stories.questions(pairs)
        >>> tomlens.evaluate_steering(model, probes, questions, k=1, alpha=2, n_random=1).tuned
        {'probe': {'k': 1, 'alpha': 2.0}}
    """
    experiment = probing_experiment(model, probes, options)
    check_count("n_random", n_random)
    check_choice("generation", generation, (False, True))
    variants = _variants(probes, OWN if toward is not None and variants is None else variants)
    if toward is not None and OWN not in variants:
        warn(f"toward belongs to the variant {OWN!r}, which is not among these. It is not used.")
    grid = _grid(probes, k, alpha)
    steerer = _Steerer(probes, variants[0], toward, experiment.seed)
    for variant in variants:  # a steering that cannot be made is refused before any pass
        steerer.make(_SteerSetting(variant, *grid[-1]))

    by_split = _split(probes, questions, "The questions", ("select", "test"))
    select = QuestionScorer(experiment, by_split["select"], "likelihood", instruction)
    test = QuestionScorer(experiment, by_split["test"], "likelihood", instruction)
    further, counts = _other_sets(experiment, steerer, others, instruction)
    if generation:
        generating = QuestionScorer(experiment, test.questions, "generation", instruction)
        further = {GENERATION: (generating, steerer)} | further
    perplexity = PerplexityScorer(experiment, neutral)

    tried = [_SteerSetting(variant, *dose) for variant in variants for dose in grid]
    parts = {SELECT: steerer.run(select, [_SteerSetting(UNSTEERED), *tried], "tune")}
    tuned = [_best(parts[SELECT], tried, variant) for variant in variants]
    randoms = [_SteerSetting(RANDOM, *tuned[0][1:3], draw) for draw in range(n_random)]
    reported = [_SteerSetting(UNSTEERED), *tuned, *randoms]
    doses = [_SteerSetting(variants[0], *dose) for dose in grid]
    doses += [_SteerSetting(RANDOM, *dose, draw) for dose in grid for draw in range(n_random)]
    main = steerer.run(test, list(dict.fromkeys(reported + doses)), "test")

    brief = [_SteerSetting(UNSTEERED), tuned[0], *randoms]
    for name, (scorer, its_steerer) in further.items():
        parts[name] = its_steerer.run(scorer, reported if name == GENERATION else brief, name)
    data = main.data.merge(perplexity.read([steerer.make(setting) for setting in brief]))

    arguments = SteeringStudyArguments(
        **main.record["arguments"],
        grid=list(map(list, grid)),
        variants=variants,
        n_random=int(n_random),
        toward=probes.classes[probes.class_number(toward)] if OWN in variants else None,
    )
    record = SteeringStudyRecord(
        **experiment.record(test.questions, arguments),
        tuned={one.variant: {"k": one.k, "alpha": one.alpha} for one in tuned},
        probes={name: probes.record.get(name) for name in ("stimuli_hash", "arguments")},
        questions={MAIN: {name: len(found) for name, found in by_split.items()}} | counts,
    )
    return SteeringStudy(data, test.questions, record, parts).issue_warnings()


class _Steerer(NamedTuple):
    """Makes the steering of each setting. Random directions go on the `main` variant's heads."""

    probes: Probes
    main: str
    toward: Label | None
    seed: int

    def make(self, setting: _SteerSetting) -> Edits:
        variant, k, alpha, draw = setting
        if variant == UNSTEERED:
            return Edits()
        if variant == OWN:
            return self.probes.steering(k, alpha, toward=self.toward)
        if variant != RANDOM:
            return self.probes.steering(k, alpha, variant)
        ranked = probes_for(self.probes, self.main)
        return random_steering(ranked, ranked.ranking(k), alpha, self.seed + draw, Scope("reply"))

    def run(self, scorer: QuestionScorer, settings: Sequence[_SteerSetting], label: str) -> Answers:
        """Ask the questions under each setting, whose fields label the `setting` axis."""
        coords = {name: [getattr(one, name) for one in settings] for name in _SteerSetting._fields}
        return scorer.score([self.make(setting) for setting in settings], label, **coords)


def _listed(given: Any, name: str) -> list[Any]:
    if not (values := as_list(given)):
        raise TomlensError(f"{name} is empty. Give at least one value.")
    return values


def _variants(probes: Probes, given: str | Iterable[str] | None) -> list[str]:
    """The variants that a user names, checked. By default, all whose probes were fitted."""
    if given is None:
        fitted = probes.record["classes"]
        return [variant for variant, (target, _) in VARIANTS.items() if target in fitted] or [OWN]
    variants = _listed(given, "variants")
    for variant in variants:
        check_choice("variant", variant, [*VARIANTS, OWN])
    return list(dict.fromkeys(variants))


def _grid(probes: Probes, k: Any, alpha: Any) -> list[tuple[int, float]]:
    """Every (k, alpha) to try. The weakest comes first, and so wins a tie."""
    ks = [min(one, probes.count) for one in DEFAULT_KS] if k is None else _listed(k, "k")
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
    """Sort questions by the split that their scenario had for the probes.

    Each of the `needed` splits must get a question. `what` names the questions in an error.
    """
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
    with_splits = zip(probes.statements, probes.splits, strict=True)
    used = [(str(s.text), split) for s, split in with_splits if split != "test"]
    for question, split in zip(listed, splits, strict=True):
        if split == "test" and str(question.group) not in probed:
            # Under another group, or none, the question may still tell a story that was probed.
            story = str(question.story).strip()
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


def _other_sets(
    experiment: Experiment, steerer: _Steerer, others: Any, instruction: str
) -> tuple[dict[str, tuple[QuestionScorer, _Steerer]], dict[str, dict[str, int]]]:
    """For each set in `others`: its scorer with its steerer, and its count in each split."""
    if not isinstance(others, Mapping | None):
        raise TomlensError("others must be a dict from names to lists of questions.")
    further, counts = {}, {}
    for name, given in (others or {}).items():
        if not isinstance(name, str) or name in OWN_TESTS:
            raise TomlensError(f"A set of questions cannot be named {name!r}. Rename it.")
        its_steerer = steerer
        if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Probes):
            given, applied = given
            if not applied.data["weights"].equals(steerer.probes.data["weights"]):
                raise TomlensError(f"The probes of {name!r} must be apply_probes of the main ones.")
            its_steerer = steerer._replace(probes=applied.view(steerer.probes.target))
            its_steerer.make(_SteerSetting(steerer.main, 1, 1.0))
        by_split = _split(steerer.probes, given, f"The questions {name!r}", ["test"])
        with naming(f"The questions {name!r}"):
            scorer = QuestionScorer(experiment, by_split["test"], "likelihood", instruction)
        further[name] = scorer, its_steerer
        counts[name] = {split: len(found) for split, found in by_split.items()}
    return further, counts


def _best(select: Answers, tried: list[_SteerSetting], variant: str) -> _SteerSetting:
    """A variant's best dose on the select scenarios: by the main measure, and then by the margin.

    The margin is the right option's score minus that of the best other option.
    """
    names = select.main_measure, "margin"
    # Setting 0 is the unsteered model, and the rest are those of `tried`.
    rate, margin = (select.measures[name].values.mean(0)[1:] for name in names)
    own = [index for index, setting in enumerate(tried) if setting.variant == variant]
    return tried[max(own, key=lambda index: (np.round(rate[index], 9), np.round(margin[index], 3)))]
