"""`controls`: the tuned bridge beside every baseline, on the same dialogues and steps."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from tomlens.disk import FilePath
from tomlens.edits.base import Edits
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.resuming import open_checkpoint
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, as_list, check_choice, check_count
from tomlens.methods.evaluation.perplexity import PerplexityScorer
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
from tomlens.studies.costom.transfer import Route, StateTransfer, scripts, tail


class Run(NamedTuple):
    """One row of the comparison. With no blocks nothing is trained."""

    arm: str
    route: Route
    blocks: tuple[int, ...] = ()
    seed: int = 0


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
    checkpoint: FilePath | None = None,
    format: Format | None = None,
    engine: str = "auto",
    seed: int = 42,
    progress: bool = True,
) -> Controls:
    """Train and test `align` and its controls. By default that is 23 trainings.

    Args:
        others: Sets out of distribution by name; or how many dialogues to draw of each of unseen
            wordings, unseen items, the other task, and false-belief stories.
        arms: Only these controls. Zero-shot and CoSToM always run.
        n_seeds: Trainings of each arm. `n_random` is the draws of random layers, one seed each.
        judge: As in `respond`, but by default replies are neither generated nor judged.
        checkpoint: A folder to resume from. The other arguments are those of `align`.
    """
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
    options: dict[str, Any] = {"format": format, "engine": engine, "progress": progress}
    base = Experiment(model, seed=seed, **options)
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
    arguments |= {"train": base.record([*fit, *held])["stimuli_hash"], "n_train": len(fit)}
    # A judge has no identity to check, so a checkpoint keeps replies, and they are judged anew.
    run_of = base.record(exam.dialogues, **arguments, judge=judge is not False or None)
    items = (item for script in exam.scripts for item in script.plain())
    kept = open_checkpoint(base, checkpoint, run_of, items)
    record = base.record(exam.dialogues, **arguments, judge=judge_name(judge))

    found, adapters = [], dict[Run, Edits]()

    def add(replies: dict[str, Any], scores: dict[str, np.ndarray]) -> None:
        found.append(exam.judged(replies, scores))
        if (noise := replies.get("noise")) is not None:
            record["rounding_noise"] = max(noise, record["rounding_noise"] or 0)

    for run in runs:
        label = "-".join([run.arm.replace(",", "").replace(" ", "_"), str(run.seed)])
        if kept and (saved := kept.read_if_whole(label)):
            add(*saved)
            continue
        edits = Edits()
        if run.arm == names.STEERING:
            edits = steering(model, fit, route.layer or 0, **options)
        elif run.blocks:
            # Direct mode tests the adapter that was trained through the bridge.
            source = run._replace(arm=names.COSTOM, route=route) if run.arm == names.DIRECT else run
            folder = kept.folder / label.replace("_direct", "") if kept else None
            edits = adapters.get(source) or training(source).run(steps, folder, source.arm)
            adapters = {source: edits}
        replies, scores = exam.sit(run, Experiment(model, seed=seed, edits=edits, **options))
        if kept:
            kept.write(label, replies, scores)
        add(replies, scores)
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

    def sit(self, run: Run, experiment: Experiment) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The replies, of the arm and its prompted form with the rounding noise, and the scores."""
        transfer, test = StateTransfer(experiment, run.route), slice(len(self._test))
        hits = np.full((len(self.dialogues), len(self._measures)), np.nan)
        with experiment.bar(f"test {run.arm}", len(self.dialogues), " dialogues") as bar:
            for row, script, asks in zip(hits, self.scripts, self._asks, strict=True):
                answers = [ask.options.index(ask.answer) for ask in asks]
                right = best_options(transfer.ask(script)) == answers
                is_offer = np.array([ask.state == OFFER for ask in asks])
                row[:2] = right[~is_offer].sum(), right[is_offer].sum()
                bar.update()
        if run.arm in names.CROSSED:
            hits[test, 2] = Talk(transfer, self._test, scaffold=True).offers()[0]
        found = {"hits": hits, "prompted": np.full_like(hits, np.nan)}
        found["prompted"][test, 1] = hits[test, 2]
        keys = ("hits", "prompted")[: 1 + (run.arm == names.ZERO_SHOT)] if self._judges else ()
        replies = {
            k: Talk(transfer, self._test, k == "prompted").replies(MAX_NEW_TOKENS) for k in keys
        }
        read = PerplexityScorer(experiment, NEUTRAL_TEXTS).read([Edits()])
        found |= {"loss": read["loss"].values[:, 0].copy(), "tokens": read["tokens"].values}
        return {**replies, "noise": experiment.noise}, found

    def judged(
        self, replies: dict[str, Any], scores: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        for key in {"hits", "prompted"} & set(replies):
            scores[key][: len(self._test), 3:] = self._talk.judged(replies[key], self._judges)
        return scores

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
