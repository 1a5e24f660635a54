"""`controls`: the tuned bridge beside every baseline, on the same dialogues and steps."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
import xarray as xr

from tomlens.edits.base import Edits
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, as_list, check_choice, check_count
from tomlens.methods.evaluation.perplexity import PerplexityScorer
from tomlens.results.record import hash_stimuli
from tomlens.results.statistics import best_options
from tomlens.stories.dialogues.dialogue import OFFER, Dialogue, check_dialogues, mental
from tomlens.stories.dialogues.generators import negotiations, persuasions
from tomlens.stories.dialogues.views import narrated
from tomlens.stories.generate.generators import false_belief
from tomlens.stories.items import group_labels
from tomlens.stories.neutral import NEUTRAL_TEXTS
from tomlens.stories.views import questions
from tomlens.studies.costom.align import check_apart, count_steps, hold_out, labelled, route_of
from tomlens.studies.costom.alternatives import steering
from tomlens.studies.costom.judge import Judge
from tomlens.studies.costom.respond import MAX_NEW_TOKENS, Talk, check_judge, judge_name
from tomlens.studies.costom.results import controls as names
from tomlens.studies.costom.results.controls import Controls
from tomlens.studies.costom.results.replies import CRITERIA
from tomlens.studies.costom.results.trace import Trace
from tomlens.studies.costom.training import Recipe, Training
from tomlens.studies.costom.transfer import Route, StateTransfer, script_pieces, scripts, tail


class Run(NamedTuple):
    """One row of the comparison. With no blocks nothing is trained."""

    arm: str
    route: Route
    blocks: tuple[int, ...] = ()
    seed: int = 0

    @property
    def label(self) -> str:
        return f"{self.arm.replace(',', '').replace(' ', '_')}-{self.seed}"


@public_method(
    without=["edits", "metric"], may_change=["arms", "n_seeds", "n_random", "judge"], seed=42
)
def controls(
    model: Model,
    train: Iterable[Dialogue],
    test: Iterable[Dialogue],
    layer: int | Trace,
    *,
    validation: Iterable[Dialogue] | float = 0.2,
    others: Mapping[str, Iterable[Dialogue]] | int = 8,
    arms: Iterable[str] | None = None,
    steps: int | None = None,
    learning_rate: float = 1e-4,
    rank: int = 16,
    lora_alpha: float = 32.0,
    dropout: float = 0.1,
    patience: int = 3,
    n_seeds: int = 3,
    n_random: int = 5,
    judge: Judge | Literal[False] | None = False,
    **options: Unpack[RunOptions],
) -> Controls:
    """Train and test `align` and its controls. By default that is 23 trainings.

    Args:
        others: Sets out of distribution by name; or how many dialogues to draw of each of unseen
            wordings, unseen items, the other task, and false-belief stories.
        arms: Only these controls. Zero-shot and CoSToM always run.
        n_seeds: Trainings of each arm. `n_random` is the draws of random layers, one seed each.
        judge: As in `respond`, but by default replies are neither generated nor judged.
    """
    seed = options["seed"]
    fit, held = hold_out(check_dialogues(train), validation, seed)
    check_count("n_seeds", n_seeds)
    check_count("n_random", n_random)
    check_judge(judge)
    sets = {names.TEST: check_dialogues(test)} | _others(others, fit, seed)
    sets = {name: labelled(members) for name, members in sets.items()}
    for name, members in sets.items():
        check_apart([*fit, *held], members, name)
    steps, recipe = (
        count_steps(steps, fit),
        Recipe(rank, lora_alpha, dropout, learning_rate, patience),
    )
    base = Experiment(model, **options)
    route = route_of(layer, base.view)
    runs = _choose(list(_runs(route, base.view.n_layers, n_seeds, n_random, base.seed)), arms)
    exam = _Exam(base, sets, judge)

    def training(run: Run) -> Training:
        data = (
            _shuffled(part, run.seed) if run.arm == names.SHUFFLED else part for part in (fit, held)
        )
        return Training(base, *data, run.route, run.blocks, recipe, run.seed)  # type: ignore[call-arg, arg-type]

    training(next(run for run in runs if run.blocks))  # checks, before any pass
    arguments = {"layer": route.layer, "into": route.into, "steps": steps, **asdict(recipe)}
    arguments |= {"train": hash_stimuli([*fit, *held]), "n_train": len(fit)}
    record = base.record(exam.dialogues, {**arguments, "judge": judge_name(judge)})
    found, adapters, kept = [], dict[Run, Edits](), base.loop.checkpoint
    for run in runs:
        edits = Edits()
        if run.arm == names.STEERING:
            shared: Any = {name: value for name, value in options.items() if name != "seed"}
            edits = steering(model, fit, route.layer or 0, **shared)
        elif run.blocks:
            # Direct mode tests the adapter that was trained through the bridge.
            source = run._replace(arm=names.COSTOM, route=route) if run.arm == names.DIRECT else run
            section = kept.section(f"train-{source.label}")
            edits = adapters.get(source) or training(source).run(steps, section, source.arm)
            adapters = {source: edits}
        own = RunOptions(edits=edits, checkpoint=kept.section(f"test-{run.label}"))
        experiment = Experiment(model, **options | own)
        found.append(exam.sit(run, experiment))
        base.loop.note_noise(experiment.loop.noise)
    record["rounding_noise"] = base.loop.noise
    return Controls(exam.collect(runs, found), exam.dialogues, record).issue_warnings()


def _runs(route: Route, depth: int, n_seeds: int, n_random: int, seed: int) -> Iterator[Run]:
    chosen, everything = tuple(range((route.layer or 0) + 1)), tuple(range(depth))
    yield from (
        Run(names.ZERO_SHOT, Route()),
        Run(names.UNTUNED, route),
        Run(names.STEERING, Route()),
    )
    for run in (partial(Run, seed=seed + n) for n in range(n_seeds)):
        yield run(names.COSTOM, route, chosen)
        yield run(names.DIRECT, Route(), chosen)
        yield run(names.EVERY_BLOCK, Route(), everything)
        yield run(names.DECODER, route._replace(tunes_decoder=True), everything[route.into + 1 :])
        yield run(names.MID_DEPTH, route._replace(layer=depth // 2), everything[: depth // 2 + 1])
        yield run(names.NO_BRIDGE, Route(), chosen)
        yield run(names.SHUFFLED, route, chosen)
    for draw in range(seed, seed + n_random):
        blocks = tuple(sorted(random.Random(draw).sample(everything, len(chosen))))
        # Blocks above the layer that is read would get no gradient.
        yield Run(names.RANDOM, route._replace(layer=blocks[-1]), blocks, draw)


def _choose(runs: list[Run], arms: Iterable[str] | None) -> list[Run]:
    if arms is None:
        return runs
    wanted = as_list(arms)
    for arm in wanted:
        check_choice("arm", arm, names.ARMS)
    return [run for run in runs if run.arm in (names.ZERO_SHOT, names.COSTOM, *wanted)]


def _others(
    others: Mapping[str, Iterable[Dialogue]] | int, train: Sequence[Dialogue], seed: int
) -> dict[str, list[Dialogue]]:
    if isinstance(others, Mapping):
        if names.TEST in others:
            raise TomlensError(f"A set in others is named {names.TEST!r}. Rename it.")
        return {str(name): check_dialogues(members) for name, members in others.items()}
    check_count("others", others, least=0)
    if not others:
        return {}
    is_persuasion = (train[0].meta or {}).get("task") == "persuasion"
    same, other = (persuasions, negotiations) if is_persuasion else (negotiations, persuasions)
    return {
        "unseen wordings": same(others, seed, held_out="wordings"),
        "unseen items": same(others, seed, held_out="items"),
        "the other task": other(others, seed),
        "false-belief stories": narrated(questions(false_belief(others, seed))),
    }


def _shuffled(dialogues: Sequence[Dialogue], seed: int) -> list[Dialogue]:
    """Each question takes the answer of another dialogue, which teaches only the format."""
    decks, rng = defaultdict(list), random.Random(seed)
    for ask in (ask for dialogue in dialogues for ask in mental(dialogue)):
        decks[ask[:3], len(ask.options)].append(ask.options.index(ask.answer))
    for deck in decks.values():
        rng.shuffle(deck)
    return [
        replace(
            dialogue,
            asks=[
                ask._replace(answer=ask.options[decks[ask[:3], len(ask.options)].pop()])
                for ask in mental(dialogue)
            ],
        )
        for dialogue in dialogues
    ]


class _Exam:
    """What every run is tested on, tokenized once."""

    def __init__(
        self,
        base: Experiment,
        sets: dict[str, list[Dialogue]],
        judge: Judge | Literal[False] | None,
    ) -> None:
        self._sets, self._test = sets, sets[names.TEST]
        self.dialogues = [dialogue for members in sets.values() for dialogue in members]
        self._asks = [
            [*mental(d), *(a for a in d.asks if a.state == OFFER)] for d in self.dialogues
        ]
        self.scripts = scripts(base, self.dialogues, (map(tail, asks) for asks in self._asks))
        self._talk = Talk(StateTransfer(base, Route()), self._test, True)
        self._talk.check(1 if judge is False else MAX_NEW_TOKENS)
        self._judges = [] if judge is False else self._talk.judges(judge, MAX_NEW_TOKENS)
        self._measures = [names.STATES, names.OFFERS, names.SCAFFOLDED]
        self._measures += CRITERIA if self._judges else ()

    def sit(self, run: Run, experiment: Experiment) -> dict[str, np.ndarray]:
        """The scores of one run, and of its prompted form."""
        transfer, test = StateTransfer(experiment, run.route), slice(len(self._test))

        def count_right(index: int) -> np.ndarray:
            asks = self._asks[index]
            answers = [ask.options.index(ask.answer) for ask in asks]
            right = best_options(transfer.ask(self.scripts[index])) == answers
            is_offer = np.array([ask.state == OFFER for ask in asks])
            return np.array([right[~is_offer].sum(), right[is_offer].sum()])

        hits = np.full((len(self.dialogues), len(self._measures)), np.nan)
        label, pieces = f"test {run.arm}", script_pieces(self.scripts)
        hits[:, :2] = experiment.loop.map(label, pieces, count_right, unit="dialogues")
        if run.arm in names.CROSSED:
            hits[test, 2] = Talk(transfer, self._test, scaffold=True).offers()[0]
        found = {"hits": hits, "prompted": np.full_like(hits, np.nan)}
        found["prompted"][test, 1] = hits[test, 2]
        keys = ("hits", "prompted")[: 1 + (run.arm == names.ZERO_SHOT)] if self._judges else ()
        for key in keys:
            # A judge has no fingerprint, so a checkpoint keeps replies, and they are judged anew.
            replies = Talk(transfer, self._test, key == "prompted").replies(MAX_NEW_TOKENS)
            found[key][test, 3:] = self._talk.judged(replies, self._judges)
        read = PerplexityScorer(experiment, NEUTRAL_TEXTS).read([Edits()])
        found |= {"loss": read["loss"].values[:, 0].copy(), "tokens": read["tokens"].values}
        return found

    def collect(self, runs: list[Run], found: list[dict[str, np.ndarray]]) -> xr.Dataset:
        """Prompted is the zero-shot model with the scaffold, so it comes from that run."""
        prompted = {"hits": found[0]["prompted"], "loss": found[0]["loss"] * np.nan}
        runs, found = [*runs, Run(names.PROMPTED, Route())], [*found, prompted]
        offers = np.array([sum(ask.state == OFFER for ask in asks) for asks in self._asks])
        asked = np.ones((len(offers), len(self._measures)))
        asked[:, :3] = np.transpose([[len(asks) for asks in self._asks] - offers, offers, offers])
        sets = [name for name, members in self._sets.items() for _ in members]
        return xr.Dataset(
            {
                "hits": (("run", "dialogue", "measure"), np.stack([one["hits"] for one in found])),
                "asked": (("dialogue", "measure"), asked),
                "loss": (("run", "text"), np.stack([one["loss"] for one in found])),
                "tokens": ("text", found[0]["tokens"]),
            },
            {
                "measure": self._measures,
                "arm": ("run", [run.arm for run in runs]),
                "mode": ("run", ["direct" if r.route.layer is None else "bridge" for r in runs]),
                "blocks": ("run", [" ".join(map(str, run.blocks)) for run in runs]),
                "set": ("dialogue", sets),
                "group": ("dialogue", group_labels(self.dialogues)),
            },
        )
