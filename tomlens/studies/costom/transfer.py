"""State transfer: a model answers questions on a dialogue from hidden states, not from its text.

One copy of the model plays two roles. As the *encoder* it reads the dialogue. As the *decoder* it
reads placeholder tokens and then a question, with the encoder's states written over those of the
placeholders. CoSToM calls this the bridge.

The tracing, training and replying of `tomlens.costom` all rest on it. An `Ask` is a multiple-choice
question on a dialogue, and an *offer* is one whose options are trades that a speaker could propose.
A `Tail` is the text that follows the dialogue to put a question. A `TextWithRequests` holds the
tokens of a dialogue (its `head`) and of its tails, and an `Item` is one tokenized prompt with its
options.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.generation import check_room, generate_texts
from tomlens.engine.run.loop import Piece
from tomlens.engine.run.scoring import score_options
from tomlens.engine.runners.jobs import Item
from tomlens.engine.text.placeholders import Tail, TextWithRequests, encode_with_requests
from tomlens.engine.text.tokens import Prompt, TokenPair
from tomlens.errors import TomlensError
from tomlens.results.statistics import best_options
from tomlens.stories.dialogues.dialogue import OFFER, Ask, Dialogue
from tomlens.stories.dialogues.views import ANSWER, asking
from tomlens.stories.items import name_item

OptionScores = Float[np.ndarray, "ask option"]
# Options whose lengths differ by more tokens than this are compared by their mean per token.
_MAX_LENGTH_DIFFERENCE = 2


class Route(NamedTuple):
    """How a dialogue reaches the model that answers: as states, or as plain text.

    Attributes:
        layer: The encoder's layer whose states are read. With None, the model reads the text.
        into: The decoder's layer that they are written to.
        site: Where in both layers they are read and written.
        tunes_decoder: Whether an adapter acts on the decoder instead of the encoder.
    """

    layer: int | None = None
    into: int = 0
    site: str = "resid_post"
    tunes_decoder: bool = False


def tail(ask: Ask, scaffold: str = "") -> Tail:
    """The text that follows a dialogue to ask a question.

    `scaffold` is a prompt to consider the partner first. It is used only if the ask is an offer.
    """
    if ask.state == OFFER:
        return Tail(scaffold + ask.question, f"{ask.agent}:", ask.options)
    return Tail(asking(ask), ANSWER, ask.options)


def encode_dialogues(
    experiment: Experiment,
    dialogues: Sequence[Dialogue],
    tails: Iterable[Iterable[Tail]],
    first: int = 0,
) -> list[TextWithRequests]:
    """Tokenize each dialogue with the texts that follow it. Errors number them from `first`."""
    made = []
    for index, (dialogue, of_one) in enumerate(zip(dialogues, tails, strict=True), start=first):
        name = name_item(index, dialogue)
        name += "" if dialogue.group is None else f" of conversation {dialogue.group!r}"
        if not (listed := list(of_one)):
            raise TomlensError(
                f"In {name}: there is no mental state to ask about. Use labelled dialogues; plain "
                "transcripts can only be replied to."
            )
        made.append(encode_with_requests(experiment.encoder, dialogue.text, listed, name))
    return made


def dialogue_pieces(dialogues: Iterable[TextWithRequests]) -> list[Piece]:
    """A piece of work for the scoring loop for each tokenized dialogue."""
    return [Piece(encoded.name, encoded.plain()) for encoded in dialogues]


class StateTransfer:
    """Puts questions on tokenized dialogues to a model, by one route.

    The experiment's edits act on the encoder and on plain text, and the decoder is frozen. Only a
    route that `tunes_decoder` moves the adapter to the decoder.
    """

    def __init__(self, experiment: Experiment, route: Route) -> None:
        experiment.view.resolve_layers(route.layer or 0)
        (into,) = experiment.view.resolve_layers(route.into)
        self.experiment, self.route = experiment, route._replace(into=into)

    def states(
        self, encoded: TextWithRequests, layers: Sequence[int]
    ) -> Float[Tensor, "layer pos d_model"]:
        """Read a dialogue's states at these layers, in one pass of the encoder."""
        read: dict[int, Tensor] = {}
        runner = self.experiment.runner
        source = self._edited(encoded, [Item(encoded.head)])
        with self._adapted(not self.route.tunes_decoder):
            runner.read(source, self.route.site, layers, read.__setitem__)
        return read[0]

    def plain(self, encoded: TextWithRequests) -> list[Item]:
        """A prompt for each question, with the dialogue as text."""
        return self._edited(encoded, encoded.plain())

    def with_states(self, encoded: TextWithRequests, states: Tensor | None) -> list[Item]:
        """A prompt for each question, with placeholder tokens that take these states, if any."""
        return encoded.with_placeholders(states, self.route.site, self.route.into)

    def items(self, encoded: TextWithRequests) -> list[Item]:
        """A prompt for each question, with the dialogue in the form that the route gives it."""
        if self.route.layer is None:
            return self.plain(encoded)
        return self.with_states(encoded, self.states(encoded, [self.route.layer])[0])

    def ask(self, encoded: TextWithRequests) -> OptionScores:
        """Score the options of each question on a dialogue, by the route."""
        return self.score(encoded, [self.items(encoded)], self.route.layer is None)[0]

    def is_right(self, encoded: TextWithRequests, asks: Sequence[Ask]) -> Bool[np.ndarray, " ask"]:
        """Whether the model picks the right option of each question that `encoded` holds."""
        return best_options(self.ask(encoded)) == [ask.options.index(ask.answer) for ask in asks]

    def score(
        self, encoded: TextWithRequests, readings: Sequence[Sequence[Item]], is_plain: bool
    ) -> list[OptionScores]:
        """Score the options of the same questions in each of several readings of a dialogue.

        A reading is what `plain` or `with_states` returns. Its prompts share their beginning, which
        is computed once.
        """
        pieces = [Piece(encoded.name, items) for items in readings]
        normalised = any(map(_is_uneven, readings[0]))
        with self._adapted(is_plain or self.route.tunes_decoder):
            scores = score_options(self.experiment, "", pieces, normalised=normalised)
        for items, of_reading in zip(readings, scores, strict=True):
            for item, of_item in zip(items, of_reading, strict=True):
                if _is_uneven(item):  # by their sums, the shortest option would always win
                    of_item[: len(item.answers)] /= list(map(len, item.answers))
        return scores

    def generate(self, dialogues: Sequence[TextWithRequests], max_new_tokens: int) -> list[str]:
        """Continue each dialogue's first prompt greedily, by the route."""
        prompts = [_as_pair(encoded, self.items(encoded)[0]) for encoded in dialogues]
        with self._adapted(self.route.layer is None or self.route.tunes_decoder):
            return generate_texts(self.experiment, prompts, max_new_tokens)

    def check_room(self, dialogues: Sequence[TextWithRequests], max_new_tokens: int) -> None:
        """Refuse a dialogue whose reply would not fit into the model's context."""
        check_room(self.experiment, [_as_pair(s, s.plain()[0]) for s in dialogues], max_new_tokens)

    def _adapted(self, is_on: bool) -> AbstractContextManager[None]:
        return self.experiment.view.adapted(self.experiment.edits.low_rank if is_on else ())

    def _edited(self, encoded: TextWithRequests, items: Sequence[Item]) -> list[Item]:
        placed = self.experiment.place([_as_pair(encoded, item) for item in items])
        return [pair.clean.item for pair in placed]


def _is_uneven(item: Item) -> bool:
    """Whether an item's options differ too much in length to be compared by their sums."""
    lengths = list(map(len, item.answers))
    return max(lengths) - min(lengths) > _MAX_LENGTH_DIFFERENCE


def _as_pair(encoded: TextWithRequests, item: Item) -> TokenPair:
    prompt = Prompt(item, {}, [], [])
    return TokenPair(prompt, prompt, encoded.name)
