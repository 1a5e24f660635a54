"""`respond`: the next turn, and whether it acts on what the partner wants."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Literal, Unpack

import numpy as np
import xarray as xr

from tomlens.edits.lora import Learnt
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.loop import Piece
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.text.placeholders import Script, Tail
from tomlens.errors import TomlensError, check_choice, check_count, warn
from tomlens.results.statistics import best_options
from tomlens.stories.dialogues.asking import NEXT_TURN
from tomlens.stories.dialogues.dialogue import OFFER, Dialogue, check_dialogues, next_speaker
from tomlens.stories.items import check_items, group_labels
from tomlens.studies.costom.judge import Judge, LocalJudge, ask_judge
from tomlens.studies.costom.results.replies import CRITERIA, Replies
from tomlens.studies.costom.transfer import Route, StateTransfer, script_pieces, scripts, tail

SCAFFOLD = "First consider what the other wants, believes and intends.\n"
MAX_NEW_TOKENS = 60


@public_method(without=["metric"], may_change=["judge"])
def respond(
    model: Model,
    dialogues: Iterable[Dialogue],
    *,
    mode: str = "bridge",
    layer: int | None = None,
    scaffold: bool = False,
    judge: Judge | Literal[False] | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    **options: Unpack[RunOptions],
) -> Replies:
    """Write each dialogue's next turn greedily, judge it, and score the offers.

    Args:
        edits: An adapter, a steering or any others. They never act on the bridge's decoder.
        mode: "bridge": the frozen decoder replies from the encoder's states. "direct": the edited
            model replies from the text.
        layer: Where the bridge reads; by default where the adapter was trained to be read.
        scaffold: First have the model say what the partner wants, and put that in the prompt.
        judge: From (history, reply) to three scores. By default `local_judge(model)`; False for
            none.
    """
    listed = check_dialogues(dialogues)
    check_choice("mode", mode, ("bridge", "direct"))
    check_count("max_new_tokens", max_new_tokens)
    check_judge(judge)
    experiment = Experiment(model, **options)
    transfer = StateTransfer(experiment, _route(experiment, mode, layer))
    talk = Talk(transfer, listed, scaffold)
    talk.check(max_new_tokens)
    judges = [] if judge is False else talk.judges(judge, max_new_tokens)
    right, asked = talk.offers()
    replies = talk.replies(max_new_tokens)
    data = xr.Dataset(
        {"right": ("dialogue", right), "offers": ("dialogue", asked)},
        {"group": ("dialogue", group_labels(listed)), "reply": ("dialogue", replies)},
    )
    if judge is not False:
        data["scores"] = ("dialogue", "criterion"), talk.judged(replies, judges)
        data.coords["criterion"] = list(CRITERIA)
    arguments = {"mode": mode, "layer": transfer.route.layer, "scaffold": bool(scaffold)}
    record = experiment.record(
        listed, {**arguments, "judge": judge_name(judge), "max_new_tokens": int(max_new_tokens)}
    )
    return Replies(data, listed, record).issue_warnings()


def judge_name(judge: object) -> str | None:
    if judge is None:
        return "local"
    return getattr(judge, "__name__", type(judge).__name__) if judge else None


def check_judge(judge: object) -> None:
    if not (judge is None or judge is False or callable(judge)):
        raise TomlensError("judge must be a function from (history, reply) to three scores.")


def _route(experiment: Experiment, mode: str, layer: int | None) -> Route:
    if mode == "direct":
        if layer is not None:
            raise TomlensError("layer belongs to mode='bridge'. Leave it out.")
        return Route()
    routes = {Route(*one.route) for one in experiment.edits.low_rank if isinstance(one, Learnt)}
    route = routes.pop() if len(routes) == 1 else Route()
    if layer is not None:
        route = route._replace(layer=experiment.view.resolve_layers([layer])[0])
    if route.layer is None:
        raise TomlensError(
            "The bridge needs a layer to read. Give edits=adapter or layer=, or use mode='direct'."
        )
    if any(step.scope.at == "reply" for step in experiment.edits.steps):
        warn("A steering acts from the reply on, which the encoder never sees. Use mode='direct'.")
    tuned = (layer for one in experiment.edits.low_rank for layer, _ in one.factors)
    if max([*tuned, *(step.layer for step in experiment.edits.steps)], default=0) > route.layer:
        warn(f"The bridge reads layer {route.layer}, so edits above it change nothing.")
    return route


class Talk:
    """What a model says next in some dialogues, by one route."""

    def __init__(
        self, transfer: StateTransfer, dialogues: Sequence[Dialogue], scaffold: bool
    ) -> None:
        self.transfer, self.dialogues, self.scaffold = transfer, dialogues, bool(scaffold)

    def check(self, max_new_tokens: int) -> None:
        check_items(self.dialogues, Dialogue, "turns", next_speaker)  # type: ignore[arg-type]
        tails = [[next_turn(d, SCAFFOLD * self.scaffold)] for d in self.dialogues]
        made = scripts(self.transfer.experiment, self.dialogues, tails)
        self.transfer.check_room(made, max_new_tokens)

    def offers(self) -> tuple[list[int], list[int]]:
        """For each dialogue, how many offers are right, and how many it has."""
        leads = self._leads
        offers = [[ask for ask in d.asks if ask.state == OFFER] for d in self.dialogues]

        def count_right(index: int) -> np.ndarray:
            if not (asks := offers[index]):
                return np.zeros(0, bool)
            script = self._script(index, [tail(ask, leads[index, ask.agent]) for ask in asks])
            keys = [ask.options.index(ask.answer) for ask in asks]
            return best_options(self.transfer.ask(script)) == keys

        pieces = [Piece(f"dialogue {index}", []) for index in range(len(offers))]
        right = self.transfer.experiment.loop.map("offers", pieces, count_right, unit="dialogues")
        return [int(one.sum()) for one in right], list(map(len, offers))

    def replies(self, max_new_tokens: int) -> list[str]:
        made = [
            self._script(index, [next_turn(d, self._leads[index, next_speaker(d)[0]])])
            for index, d in enumerate(self.dialogues)
        ]
        texts = self.transfer.generate(made, max_new_tokens)
        # A turn is a line: after it, a model goes on to write the partner's.
        return [text.strip().partition("\n")[0] for text in texts]

    def judged(self, replies: Sequence[str], judges: Sequence[Judge]) -> list[list[float]]:
        scores = []
        with self.transfer.experiment.loop.bar("judge", len(replies), "replies") as bar:
            for index, (dialogue, reply) in enumerate(zip(self.dialogues, replies, strict=True)):
                scores.append(ask_judge(judges[index], dialogue.text, reply, f"dialogue {index}"))
                bar.update()
        return scores

    def judges(self, judge: Judge | None, max_new_tokens: int) -> list[Judge]:
        """For each dialogue the user's, or the local one for its task, which must have room."""
        experiment, found = self.transfer.experiment, []
        model, format = experiment.view.model, experiment.encoder.format
        local = cache(partial(LocalJudge, model, format=format, engine=experiment.engine.name))
        for index, dialogue in enumerate(self.dialogues):
            is_persuasion = (dialogue.meta or {}).get("task") == "persuasion"
            found.append(judge or local("persuasion" if is_persuasion else "negotiation"))
            if isinstance(found[-1], LocalJudge):
                name = f"the judge's prompt for dialogue {index}"
                found[-1].prompts(dialogue.text, " a" * max_new_tokens, name)
        return found

    @cached_property
    def _leads(self) -> dict[tuple[int, str], str]:
        """What precedes a request, by dialogue and by each agent who offers or speaks next.

        With the scaffold, it is the model's own view of which item the partner wants most.
        """
        leads, asked = {}, []
        for index, dialogue in enumerate(self.dialogues):
            offering = [ask.agent for ask in dialogue.asks if ask.state == OFFER]
            for agent in dict.fromkeys([*offering, next_speaker(dialogue)[0]]):
                leads[index, agent] = SCAFFOLD * self.scaffold
                asks = [ask for ask in dialogue.asks if ask[:3] == ("belief", agent, "high")]
                asked += [(index, asks[0])] if self.scaffold and asks else []
        made = [self._script(index, [tail(ask)]) for index, ask in asked]
        found = self.transfer.experiment.loop.map(
            "scaffold",
            script_pieces(made),
            lambda n: self.transfer.ask(made[n])[0],
            unit="questions",
        )
        for (index, ask), scores in zip(asked, found, strict=True):
            item = ask.options[np.argmax(scores[:-1])]  # the last option names no item
            leads[index, ask.agent] += f"{ask.question} {item.capitalize()}.\n"
        return leads

    def _script(self, index: int, tails: list[Tail]) -> Script:
        return scripts(self.transfer.experiment, [self.dialogues[index]], [tails], index)[0]


def next_turn(dialogue: Dialogue, scaffold: str = "") -> Tail:
    speaker = next_speaker(dialogue)[0]
    return Tail(scaffold + NEXT_TURN.format(agent=speaker), f"{speaker}:")
