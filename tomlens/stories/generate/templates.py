"""Generating many pairs from a user's template, which is a pair whose texts have slots.

A `Pair` is a clean and a corrupt prompt with their answers. Its spans (named parts of the prompts)
and its controls (variants of the pair) are filled in too. A *cast* is one choice of a word for each
slot, and gives one pair. Pairs whose casts have the same words share a `group`, so that splits and
statistics treat them as one scenario.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from string import Formatter, digits
from typing import Any

from tomlens.errors import TomlensError
from tomlens.stories.conversation import Conversation, check_prompt
from tomlens.stories.generate.casting import Cast, count_casts, draw_casts, name_group
from tomlens.stories.pair import Pair, check_pairs

MAX_WITHOUT_N = 10_000


def from_template(
    template: Pair, words: Mapping[str, Sequence[str]], n: int | None = None, seed: int = 0
) -> list[Pair]:
    """Generate pairs by filling the `{slots}` of a template from word lists.

    Words are dealt evenly over the slots, and no story comes twice.

    Args:
        template: A pair with slots in its texts, and perhaps in its spans and controls.
        words: The word list of each slot. `{place1}` and `{place2}` take different words of the
            list "place".
        n: The number of pairs. By default, every combination.
        seed: The seed of the draw.

    Returns:
        The pairs, each with its words in `meta`.

    Examples:
        >>> texts = "It is in the {place1}. Look in the", "It is in the {place2}. Look in the"
        >>> template = tomlens.Pair(*texts, "{place1}", "{place2}")
        >>> len(tomlens.stories.from_template(template, {"place": ["box", "bag", "jar"]}))
        6
    """
    if not isinstance(template, Pair):
        raise TomlensError("The template must be a tomlens.Pair whose texts hold {slots}.")
    for side in ("clean", "corrupt"):
        check_prompt(f"The template's {side} prompt", getattr(template, side))
    slots: dict[str, list[str]] = {}
    for slot in dict.fromkeys(_slots(template)):
        source = slot if slot in words else slot.rstrip(digits)
        if source not in words:
            raise TomlensError(
                f"The template's slot {{{slot}}} has no word list. Add words[{source!r}], or "
                "double the braces to keep them as text."
            )
        slots.setdefault(source, []).append(slot)
    for source, listed in words.items():
        if source not in slots:
            raise TomlensError(f"No slot uses words[{source!r}]. Add {{{source}}}, or remove it.")
        if isinstance(listed, str) or not all(isinstance(word, str) for word in listed):
            raise TomlensError(f"words[{source!r}] must be a list of strings.")
        if len(set(listed)) < max(len(listed), len(slots[source])):
            raise TomlensError(
                f"words[{source!r}] needs at least {len(slots[source])} words, with no repeats."
            )

    pools = {tuple(names): words[source] for source, names in slots.items()}
    if n is None:
        n = count_casts(pools)
        if n > MAX_WITHOUT_N:
            raise TomlensError(f"The word lists make {n:,} stories. Say how many with n=.")
    casts = draw_casts(pools, n, seed)
    return check_pairs(_fill(template, cast, name_group(cast, pools)) for cast in casts)


def _slots(value: Any) -> Iterator[str]:
    """Yield the name of each slot in a text, a list of texts, or a pair."""
    if isinstance(value, Pair):
        yield from _slots([value.clean, value.corrupt, value.answer, value.foil])
        yield from _slots([*(value.spans or {}).values(), *(value.controls or {}).values()])
    elif isinstance(value, Conversation):
        yield from _slots([message["content"] for message in value])
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _slots(part)
    elif isinstance(value, str):
        try:
            yield from (slot for _, slot, _, _ in Formatter().parse(value) if slot is not None)
        except ValueError as error:
            raise TomlensError(f"The template text {value!r} is malformed: {error}.") from None


def _fill(template: Pair, cast: Cast, group: str) -> Pair:
    """Return the template with the cast's words in its slots."""

    def fill(value: Any) -> Any:
        if isinstance(value, Conversation):
            return value.with_contents([fill(message["content"]) for message in value])
        if isinstance(value, list | tuple):
            return tuple(map(fill, value))
        if not isinstance(value, str):
            raise TomlensError(
                f"The template holds {value!r} where text belongs. A template's spans are "
                "substrings, since character ranges would move with the words."
            )
        return value.format_map(cast)

    spans = {name: fill(parts) for name, parts in (template.spans or {}).items()}
    controls = {name: _fill(pair, cast, group) for name, pair in (template.controls or {}).items()}
    return replace(
        template,
        clean=fill(template.clean),
        corrupt=fill(template.corrupt),
        answer=fill(template.answer),
        foil=fill(template.foil),
        spans=spans or None,
        group=group if template.group is None else template.group,
        meta={**cast, **(template.meta or {})},
        controls=controls or None,
    )
