"""A text's states, read from one layer and written into placeholder tokens of another run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from tomlens.engine.runners.jobs import Item, Placed, TokenEdit, Tokens
from tomlens.engine.text.tokens import Encoder
from tomlens.errors import TomlensError, naming

States = Float[Tensor, "pos d_model"]


class Tail(NamedTuple):
    """What follows the text: a request, the start of the reply, and the options to score."""

    request: str
    reply: str
    options: Sequence[str] = ()


@dataclass(frozen=True)
class Script:
    """A text's tokens with those before it, and the tokens of each tail."""

    name: str
    head: Tokens
    # The first token with a slot. Token 0 never has one: its state is abnormally large.
    start: int
    tails: list[Item]
    slot: int

    def plain(self) -> list[Item]:
        return [replace(tail, prompt=self.head + tail.prompt) for tail in self.tails]

    def slotted(self, states: States | None, site: str, layer: int) -> list[Item]:
        """Each slot keeps the position of its source. With no states, the slots stay empty."""
        positions = range(self.start, len(self.head))
        head = self.head[: self.start] + (self.slot,) * len(positions)
        writes = tuple(
            Placed((TokenEdit(site, layer, None, partial(_write, row)),), frozenset([at]), False)
            for at, row in zip(
                positions, () if states is None else states[self.start :], strict=False
            )
        )
        return [Item(head + tail.prompt, tail.answers, writes) for tail in self.tails]


def make_script(encoder: Encoder, text: str, tails: Sequence[Tail], name: str) -> Script:
    """Tokenized whole and then cut, so that the plain run is an ordinary prompt."""
    heads, items = set(), []
    for request, reply, options in tails:
        with naming(f"In {name}"):
            prompt = encoder.prompt(
                f"{text}\n{request}",
                {"text": (0, len(text))},
                options,
                reply=reply if encoder.format.chat else f"\n{reply}",
            )
        tokens, span = prompt.item.prompt, prompt.spans["text"]
        heads.add((tokens[: span[-1] + 1], max(1, span[0])))
        items.append(Item(tokens[span[-1] + 1 :], prompt.item.answers))
    if len(heads) != 1:
        raise TomlensError(f"In {name}: its tokens change with the question. End it with a stop.")
    slot = encoder.tokenizer("?", add_special_tokens=False)["input_ids"][-1]
    return Script(name, *heads.pop(), items, slot)


def _write(state: Float[Tensor, " d_model"], values: Tensor) -> Tensor:
    return state.to(values).expand_as(values)
