"""Questions on a dialogue, put to a model that reads its text or only its states."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.generation import check_room, generate_texts
from tomlens.engine.run.loop import Piece
from tomlens.engine.run.scoring import score_options
from tomlens.engine.runners.jobs import Item
from tomlens.engine.text.placeholders import Script, Tail, make_script
from tomlens.engine.text.tokens import Prompt, TokenPair
from tomlens.errors import TomlensError
from tomlens.stories.dialogues.dialogue import OFFER, Ask, Dialogue
from tomlens.stories.dialogues.views import ANSWER, asking
from tomlens.stories.items import name_item

OptionScores = Float[np.ndarray, "ask option"]
# Single words and short labels differ by up to so many tokens.
_ALIKE_IN_TOKENS = 2


class Route(NamedTuple):
    """From the encoder's `layer` into the decoder's layer `into`. With no layer, plain text."""

    layer: int | None = None
    into: int = 0
    site: str = "resid_post"
    # Whether an adapter acts on the decoder, in place of the encoder.
    tunes_decoder: bool = False


def tail(ask: Ask, scaffold: str = "") -> Tail:
    if ask.state == OFFER:
        return Tail(scaffold + ask.question, f"{ask.agent}:", ask.options)
    return Tail(asking(ask), ANSWER, ask.options)


def scripts(
    experiment: Experiment,
    dialogues: Sequence[Dialogue],
    tails: Iterable[Iterable[Tail]],
    first: int = 0,
) -> list[Script]:
    made = []
    for index, (dialogue, of_one) in enumerate(zip(dialogues, tails, strict=True), start=first):
        name = name_item(index, dialogue)
        name += f" of conversation {dialogue.group!r}" * (dialogue.group is not None)
        if not (listed := list(of_one)):
            raise TomlensError(
                f"In {name}: there is no mental state to ask about. Use labelled dialogues; plain "
                "transcripts can only be replied to."
            )
        made.append(make_script(experiment.encoder, dialogue.text, listed, name))
    return made


def script_pieces(of_all: Iterable[Script]) -> list[Piece]:
    """A piece of work for each dialogue."""
    return [Piece(script.name, script.plain()) for script in of_all]


class StateTransfer:
    """The experiment's edits act on the encoder and on plain text. The decoder is frozen."""

    def __init__(self, experiment: Experiment, route: Route) -> None:
        self.experiment, self.route = experiment, route
        experiment.view.resolve_layers([route.into, route.layer or 0])

    def states(self, script: Script, layers: Sequence[int]) -> Float[Tensor, "layer pos d_model"]:
        """One pass of the encoder, as far as the deepest layer."""
        read: dict[int, Tensor] = {}
        runner = self.experiment.runner
        source = self._edited(script, [Item(script.head)])
        with self._adapted(not self.route.tunes_decoder):
            runner.read(source, self.route.site, layers, read.__setitem__)
        return read[0]

    def plain(self, script: Script) -> list[Item]:
        return self._edited(script, script.plain())

    def slotted(self, script: Script, states: Tensor | None) -> list[Item]:
        return script.slotted(states, self.route.site, self.route.into)

    def items(self, script: Script) -> list[Item]:
        if self.route.layer is None:
            return self.plain(script)
        return self.slotted(script, self.states(script, [self.route.layer])[0])

    def ask(self, script: Script) -> OptionScores:
        return self.score(script, [self.items(script)], self.route.layer is None)[0]

    def score(
        self, script: Script, readings: Sequence[Sequence[Item]], is_plain: bool
    ) -> list[OptionScores]:
        """The items of one reading share their beginning, which is computed once."""
        pieces = [Piece(script.name, items) for items in readings]
        normalised = any(map(_is_uneven, readings[0]))
        with self._adapted(is_plain or self.route.tunes_decoder):
            scores = score_options(self.experiment, "", pieces, normalised=normalised)
        for items, of_reading in zip(readings, scores, strict=True):
            for item, of_item in zip(items, of_reading, strict=True):
                if _is_uneven(item):  # by their sums, the shortest option would always win
                    of_item[: len(item.answers)] /= list(map(len, item.answers))
        return scores

    def generate(self, of_all: Sequence[Script], max_new_tokens: int) -> list[str]:
        prompts = [_lone(script, self.items(script)[0]) for script in of_all]
        with self._adapted(self.route.layer is None or self.route.tunes_decoder):
            return generate_texts(self.experiment, prompts, max_new_tokens)

    def check_room(self, of_all: Sequence[Script], max_new_tokens: int) -> None:
        check_room(self.experiment, [_lone(s, s.plain()[0]) for s in of_all], max_new_tokens)

    def _adapted(self, is_on: bool) -> AbstractContextManager[None]:
        return self.experiment.view.adapted(self.experiment.edits.low_rank * is_on)

    def _edited(self, script: Script, items: Sequence[Item]) -> list[Item]:
        placed = self.experiment.place([_lone(script, item) for item in items])
        return [pair.clean.item for pair in placed]


def _is_uneven(item: Item) -> bool:
    lengths = list(map(len, item.answers))
    return max(lengths) - min(lengths) > _ALIKE_IN_TOKENS


def _lone(script: Script, item: Item) -> TokenPair:
    prompt = Prompt(item, {}, [], [])
    return TokenPair(prompt, prompt, script.name)
