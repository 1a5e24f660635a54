"""Lines up a pair's two prompts for edges: each clean token gets a partner and exactly one span."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from tomlens.engine.runners.jobs import Item
from tomlens.engine.text.columns import Spans, choose_columns
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError
from tomlens.results.graph import ALL, OTHER
from tomlens.stories.items import indices_of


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
        named = {str(n): (c.clean, c.corrupt) for n, c in zip(columns.names, own, strict=True)}
        last = [ALL if at == ALL else "last"] * (1 + n_later)
        spans, linked = [side + last for side in _partition(pair, named)], _links(pair)
        partners = [linked.get(token) for token in range(len(clean.prompt))]
        partners += range(len(corrupt.prompt), len(corrupt.prompt) + n_later)
        differing = (
            token
            for token, partner in enumerate(partners[: clean.last])
            if partner != token or clean.prompt[token] != corrupt.prompt[token]
        )
        lineups.append(Lineup(pair, next(differing, clean.last), partners, (spans[0], spans[1])))
    return lineups


def lineup_notes(lineups: Sequence[Lineup], at: str) -> list[str]:
    """What the user should be told about how these pairs were lined up."""
    return choose_columns([one.pair for one in lineups], at).notes


def _partition(pair: TokenPair, spans: Spans) -> list[list[str]]:
    """In each prompt, the shortest span of each token before the last."""
    longest_first = sorted(spans, key=lambda name: -len(spans[name][0]))
    found = []
    for side, prompt in enumerate((pair.clean, pair.corrupt)):
        of = {token: name for name in longest_first for token in spans[name][side]}
        found.append([of.get(token, OTHER) for token in range(prompt.item.last)])
    return found


def _links(pair: TokenPair) -> dict[int, int]:
    """Map clean tokens to their partners, span by span.

    A span with equally many tokens on both sides is matched in order. In any other, the shared
    words are matched, and so are replacements of equal length. Unlike in a sweep, the rest get no
    partner, since a forced one would give edges that mean nothing.
    """
    clean, corrupt = pair.clean.item, pair.corrupt.item
    ours, theirs = map(indices_of, _partition(pair, pair.spans))
    links = {clean.last: corrupt.last}
    for span, left in ours.items():
        right = theirs.get(span, [])
        stretches = [("", 0, len(left), 0, len(right))]
        if len(left) != len(right) or (span == OTHER and clean.last != corrupt.last):
            tokens = [clean.prompt[n] for n in left], [corrupt.prompt[n] for n in right]
            stretches = list(SequenceMatcher(None, *tokens, autojunk=False).get_opcodes())
        for _, a, b, c, d in stretches:
            if b - a == d - c:
                links.update(zip(left[a:b], right[c:d], strict=True))
    return links


def span_order(lineups: Sequence[Lineup]) -> tuple[str, ...]:
    """The spans of these pairs, in the order in which they begin. The last token's comes last.

    Tokens in no span count only from where the prompts differ, which leaves out a lone BOS.
    """
    names = dict.fromkeys(
        span
        for one in lineups
        for side in one.spans
        for token, span in enumerate(side)
        if span != OTHER or token >= one.start
    )
    last = lineups[0].spans[0][-1]
    return *(name for name in names if name != last), last
