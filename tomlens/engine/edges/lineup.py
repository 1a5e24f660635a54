"""Lines up a pair's two prompts for edges: each clean token gets a partner and exactly one span."""

from collections.abc import Sequence
from dataclasses import dataclass

from tomlens.engine.runners.jobs import Item
from tomlens.engine.text.alignment import align
from tomlens.engine.text.columns import choose_columns
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError
from tomlens.results.graph import ALL, OTHER


@dataclass(frozen=True)
class Lineup:
    """One pair, lined up.

    A prompt's *tokens* here are its own, and then those of each answer without its last.

    Attributes:
        start: The first token at which the prompts differ. Those before it carry no effect.
        partners: For each clean token, the corrupt token that corresponds to it, or None.
        spans: The span of each token: in the clean prompt, and in the corrupt one.
    """

    pair: TokenPair
    start: int
    partners: list[int | None]
    spans: tuple[list[str], list[str]]

    @property
    def items(self) -> tuple[Item, Item]:
        """The clean and the corrupt prompt."""
        return self.pair.clean.item, self.pair.corrupt.item

    @property
    def rows(self) -> int:
        """How many tokens have to be computed."""
        return len(self.partners) - self.start

    @property
    def is_shifted(self) -> bool:
        """Whether some token has no partner, or one at another position."""
        return self.partners != list(range(len(self.spans[1])))

    def unmatched(self, side: int) -> list[int]:
        """The tokens of the clean (0) or the corrupt (1) prompt that have no partner."""
        if side == 0:
            return [token for token, partner in enumerate(self.partners) if partner is None]
        return sorted(set(range(len(self.spans[1]))).difference(self.partners))


def line_up(pairs: Sequence[TokenPair], at: str) -> list[Lineup]:
    """Line up pairs, for `at` "spans" or "all".

    A token in several spans belongs to the shortest, and one in none to the span "other". The last
    token of the prompt, and those of the answers, are the span "last".
    """
    columns, lineups = choose_columns(pairs, at), []
    for pair, own in zip(pairs, columns.by_pair, strict=True):
        clean, corrupt = pair.clean.item, pair.corrupt.item
        if clean.answers != corrupt.answers:
            raise TomlensError(
                f"In {pair.name}: the answers have other tokens after the corrupt prompt than "
                "after the clean one. End both prompts in the same way."
            )
        n_later = sum(len(answer) - 1 for answer in clean.answers)
        named = sorted(zip(columns.names, own, strict=True), key=lambda one: -len(one[1].clean))
        spans = []
        for side, item in (("clean", clean), ("corrupt", corrupt)):
            of = {token: str(name) for name, column in named for token in getattr(column, side)}
            last = [ALL if at == ALL else "last"] * (1 + n_later)
            spans.append([of.get(token, OTHER) for token in range(item.last)] + last)

        linked = dict(align(pair).links)
        partners = [linked.get(token) for token in range(len(clean.prompt))]
        partners += range(len(corrupt.prompt), len(corrupt.prompt) + n_later)
        differing = (
            token
            for token, partner in enumerate(partners[: clean.last])
            if partner != token or clean.prompt[token] != corrupt.prompt[token]
        )
        lineups.append(Lineup(pair, next(differing, clean.last), partners, (spans[0], spans[1])))
    return lineups


def span_order(lineups: Sequence[Lineup]) -> tuple[str, ...]:
    """The spans of these pairs, in the order in which they begin. The last token's comes last."""
    names = dict.fromkeys(span for one in lineups for side in one.spans for span in side)
    last = lineups[0].spans[0][-1]
    return *(name for name in names if name != last), last
