"""`respond`: write a dialogue's next turn, and test whether it acts on what the partner wants.

This is the test of behaviour in CoSToM (`tomlens.costom`). A dialogue reaches the model by one of
two *routes*: as text, or over the *bridge*, where the model reads it as *encoder* and then,
unedited, replies as *decoder* from the hidden states alone (`transfer.py`). A judge (`judge.py`)
scores the reply. An *offer* is a question with three trades as options, of which the right one
gives up the item that the speaker believes the partner wants most.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Literal, Unpack

import numpy as np
import xarray as xr

from tomlens.edits.lora import TrainedLowRank
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.text.placeholders import Tail, TextWithRequests
from tomlens.errors import TomlensError, check_choice, check_count, warn
from tomlens.stories.dialogues.asking import NEXT_TURN
from tomlens.stories.dialogues.dialogue import OFFER, Dialogue, check_dialogues, next_speaker
from tomlens.stories.items import check_items, group_labels
from tomlens.studies.costom.judge import Judge, LocalJudge, ask_judge, check_judge, judge_name
from tomlens.studies.costom.results.replies import CRITERIA, Replies, RepliesArguments
from tomlens.studies.costom.transfer import (
    Route,
    StateTransfer,
    dialogue_pieces,
    encode_dialogues,
    tail,
)

# The scaffold is a prompt to think about the partner before replying.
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
        model: The model that replies.
        dialogues: The dialogues so far. Those with no labels have no offers to score.
        mode: With "bridge", the frozen decoder replies from the encoder's states. With "direct",
            the edited model replies from the text.
        layer: The layer whose states are transferred. By default it is the one that the adapter in
            `edits` was trained for.
        scaffold: First have the model say what the partner wants, and put that in the prompt.
        judge: A function from (history, reply) to three scores from 0 to 1. By default
            `local_judge(model)`; False for none.
        max_new_tokens: The most tokens of a reply.
        **options: The common arguments: see `tomlens.RunOptions`. `edits` may be an adapter, a
            steering or any others. They never act on the decoder.

    Returns:
        The replies, with the judge's scores and the accuracy of the offers.

    Examples:
        >>> talks = tomlens.stories.negotiations(2)
        >>> replies = tomlens.costom.respond(model, talks, layer=0, judge=False, max_new_tokens=3)
        >>> len(replies.texts)
        2
    """
    listed = check_dialogues(dialogues)
    check_choice("mode", mode, ("bridge", "direct"))
    check_count("max_new_tokens", max_new_tokens)
    check_judge(judge)
    experiment = Experiment(model, **options)
    transfer = StateTransfer(experiment, _route(experiment, mode, layer))
    responder = Responder(transfer, listed, scaffold)
    responder.check(max_new_tokens)
    judges = [] if judge is False else responder.judges(judge, max_new_tokens)
    right, asked = responder.offers()
    replies = responder.replies(max_new_tokens)
    data = xr.Dataset(
        {"right": ("dialogue", right), "offers": ("dialogue", asked)},
        {"group": ("dialogue", group_labels(listed)), "reply": ("dialogue", replies)},
    )
    if judge is not False:
        data["scores"] = ("dialogue", "criterion"), responder.judged(replies, judges)
        data.coords["criterion"] = list(CRITERIA)
    arguments = RepliesArguments(
        mode=mode,
        layer=transfer.route.layer,
        scaffold=bool(scaffold),
        judge=judge_name(judge),
        max_new_tokens=int(max_new_tokens),
    )
    return Replies(data, listed, experiment.record(listed, arguments)).issue_warnings()


def _route(experiment: Experiment, mode: str, layer: int | None) -> Route:
    """The route that the arguments ask for. It warns of edits that have no effect on it."""
    if mode == "direct":
        if layer is not None:
            raise TomlensError("layer belongs to mode='bridge'. Leave it out.")
        return Route()
    routes = {
        Route(*one.route) for one in experiment.edits.low_rank if isinstance(one, TrainedLowRank)
    }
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
    edited = (step.layer % experiment.view.n_layers for step in experiment.edits.steps)
    if max([*tuned, *edited], default=0) > route.layer:
        warn(f"The bridge reads layer {route.layer}, so edits above it change nothing.")
    return route


class Responder:
    """A model as the next speaker in some dialogues, by one route, with or without the scaffold."""

    def __init__(
        self, transfer: StateTransfer, dialogues: Sequence[Dialogue], scaffold: bool
    ) -> None:
        self.transfer, self.dialogues, self.scaffold = transfer, dialogues, bool(scaffold)

    def check(self, max_new_tokens: int) -> None:
        """Refuse a dialogue in which nobody can reply, or whose reply would not fit."""
        check_items(self.dialogues, Dialogue, "turns", next_speaker)  # type: ignore[arg-type]
        tails = [[next_turn(d, SCAFFOLD if self.scaffold else "")] for d in self.dialogues]
        made = encode_dialogues(self.transfer.experiment, self.dialogues, tails)
        self.transfer.check_room(made, max_new_tokens)

    def offers(self) -> tuple[list[int], list[int]]:
        """Return for each dialogue how many offers the model picks rightly, and how many it has."""
        offers = [[ask for ask in d.asks if ask.state == OFFER] for d in self.dialogues]
        having = [index for index, asks in enumerate(offers) if asks]
        made = [
            self._encode(index, [tail(ask, self._leads[index, ask.agent]) for ask in offers[index]])
            for index in having
        ]

        def is_right(number: int) -> np.ndarray:
            return self.transfer.is_right(made[number], offers[having[number]])

        right = np.zeros(len(offers), int)
        right[having] = [one.sum() for one in self._map("offers", made, is_right)]
        return right.tolist(), list(map(len, offers))

    def replies(self, max_new_tokens: int) -> list[str]:
        """Generate each dialogue's next turn."""
        made = [
            self._encode(index, [next_turn(d, self._leads[index, next_speaker(d)[0]])])
            for index, d in enumerate(self.dialogues)
        ]
        texts = self.transfer.generate(made, max_new_tokens)
        # A turn is a line: after it, a model goes on to write the partner's.
        return [text.strip().partition("\n")[0] for text in texts]

    def judged(self, replies: Sequence[str], judges: Sequence[Judge]) -> list[list[float]]:
        """Have each reply scored by its dialogue's judge."""
        scores = []
        with self.transfer.experiment.loop.bar("judge", len(replies), "replies") as bar:
            for index, (dialogue, reply) in enumerate(zip(self.dialogues, replies, strict=True)):
                scores.append(ask_judge(judges[index], dialogue.text, reply, f"dialogue {index}"))
                bar.update()
        return scores

    def judges(self, judge: Judge | None, max_new_tokens: int) -> list[Judge]:
        """A judge for each dialogue: the user's, or else the local one for the dialogue's task.

        A local judge's prompt is tried here, so that one too long is refused before any work.
        """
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
        """The text before a request, by dialogue and by each agent who offers or speaks next.

        It is empty with no scaffold. With one, it ends in the model's own answer on which item the
        partner wants most.
        """
        leads, asked = {}, []
        for index, dialogue in enumerate(self.dialogues):
            offering = [ask.agent for ask in dialogue.asks if ask.state == OFFER]
            for agent in dict.fromkeys([*offering, next_speaker(dialogue)[0]]):
                leads[index, agent] = SCAFFOLD if self.scaffold else ""
                # The question on which item this agent believes the partner ranks highest.
                asks = [ask for ask in dialogue.asks if ask[:3] == ("belief", agent, "high")]
                asked += [(index, asks[0])] if self.scaffold and asks else []
        made = [self._encode(index, [tail(ask)]) for index, ask in asked]
        found = self._map("scaffold", made, lambda n: self.transfer.ask(made[n])[0])
        for (index, ask), scores in zip(asked, found, strict=True):
            item = ask.options[np.argmax(scores[:-1])]  # the last option names no item
            leads[index, ask.agent] += f"{ask.question} {item.capitalize()}.\n"
        return leads

    def _map(
        self, label: str, made: Sequence[TextWithRequests], compute: Callable[[int], np.ndarray]
    ) -> list[np.ndarray]:
        """Call `compute` for each tokenized dialogue in the scoring loop, which saves progress.

        With nothing to do, no progress bar is shown.
        """
        loop = self.transfer.experiment.loop
        return loop.map(label, dialogue_pieces(made), compute, unit="dialogues") if made else []

    def _encode(self, index: int, tails: list[Tail]) -> TextWithRequests:
        experiment = self.transfer.experiment
        return encode_dialogues(experiment, [self.dialogues[index]], [tails], index)[0]


def next_turn(dialogue: Dialogue, scaffold: str = "") -> Tail:
    """The text that follows a dialogue to ask for its next turn, after any `scaffold`."""
    speaker = next_speaker(dialogue)[0]
    return Tail(scaffold + NEXT_TURN.format(agent=speaker), f"{speaker}:")
