"""Resolves the argument `at` of `probe` into positions, and finds their tokens in each text.

A *position* is a place that a probe reads in every text: a named span, a character's name, a
sentence or a token. The probe sees the mean activation over its tokens.

Sentences and tokens are counted from the start, and a text that has ended stays at its last one.
Counting from the end, or in shares of the length, would let an early position give away how long
the rest of the text is, and with that perhaps its label.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tomlens.engine.runners.jobs import Positions
from tomlens.engine.text.columns import choose_columns
from tomlens.engine.text.tokens import SENTENCE_NAME, Prompt, TokenPair
from tomlens.errors import TomlensError, is_whole_number
from tomlens.stories.conversation import Text, without_roles
from tomlens.stories.sentences import WORD

# The value of `at`, and the name of one position: a number for a token, and otherwise a string.
At = str | int | Sequence[str]
Name = str | int
_SERIES = ("spans", "sentences", "each")


def checked(at: Any) -> str | int | list[str]:
    """Return `at` as a plain value, if it is a word, a number or a list of different positions."""
    is_list = isinstance(at, list | tuple) and all(isinstance(name, str) for name in at)
    is_list = is_list and 0 < len(at) == len({*at} - {*_SERIES})
    if not (isinstance(at, str) or is_whole_number(at) or is_list):
        raise TomlensError(
            f"Unknown at {at!r}. Use 'spans', 'sentences' or 'each'; a token's number; or one or "
            "a list of these, with no repeats: 'last', 'all', a span's name, a character's name."
        )
    return list(at) if is_list else str(at) if isinstance(at, str) else int(at)


def series(encoded: Sequence[TokenPair], at: At) -> list[Name] | None:
    """The names of the positions that `at` asks for, or None if it asks for a single one."""
    if not isinstance(at, str):
        return None if isinstance(at, int) else list(at)
    prompts = [prompt for pair in encoded for prompt in pair.prompts]
    spans = list(dict.fromkeys(name for pair in encoded for name in pair.spans))
    if at not in _SERIES or at in spans:
        return None
    if at == "each":
        return list(range(max(map(len, prompts))))
    if at == "spans" and spans:
        ends = {name: np.mean([tokens[-1] for tokens in locate(encoded, name)]) for name in spans}
        return [*sorted(spans, key=ends.__getitem__), "last"]
    most = max(len(prompt.read_sentences) for prompt in prompts)
    return [*(f"sentence {number}" for number in range(1, most + 1)), "last"]


def locate(encoded: Sequence[TokenPair], name: Any, is_series: bool = True) -> list[Positions]:
    """The tokens of one position in each text. A pair has two texts, of which clean is first."""
    prompts = [prompt for pair in encoded for prompt in pair.prompts]
    if isinstance(name, int) and is_series:
        return [(min(name, len(prompt) - 1),) for prompt in prompts]
    if (found := SENTENCE_NAME.fullmatch(str(name))) and not any(name in p.spans for p in prompts):
        return [prompt.read_sentences[: int(found[1])][-1] for prompt in prompts]
    is_plain = isinstance(name, int) or name in ("last", "all")
    named = [
        () if is_plain else prompt.spans.get(name) or prompt.mention(name) for prompt in prompts
    ]
    if all(named):
        return named
    if is_plain or len(prompts) > len(encoded):
        both = zip(choose_columns(encoded, name).by_pair, encoded, strict=True)
        return [at for (one,), pair in both for at in (one.clean, one.corrupt)[: len(pair.prompts)]]
    pair = encoded[named.index(())]
    listed = ", ".join(map(repr, [*pair.spans, "last", "all", "sentences", "each"]))
    raise TomlensError(
        f"In {pair.name}: the span or name {name!r} is missing. Add it to the statement, or set "
        f"`at` to one of {listed}, or to a list of spans that all statements have."
    )


def lengths(prompts: Sequence[Prompt], names: Sequence[Name]) -> list[int]:
    """How many tokens or sentences each text has if the positions count those, and else []."""
    if not isinstance(names[0], str):
        return list(map(len, prompts))
    is_counted = any(SENTENCE_NAME.fullmatch(str(name)) for name in names)
    return [len(prompt.read_sentences) for prompt in prompts] if is_counted else []


def characters_seen(text: Text, prompt: Prompt, tokens: Sequence[Positions]) -> list[int]:
    """How much of a text the model has read by the end of each position, in whole words."""
    read, ends = "".join(prompt.disjoint_texts), [0, *accumulate(map(len, prompt.disjoint_texts))]
    # The model reads more than the text, such as a chat template, so each word is looked up.
    cursor, starts, seen = ends[prompt.read_sentences[0][0]], [], [0]
    for word in WORD.finditer(without_roles(text)):
        if (start := read.find(word[0], cursor)) >= 0:
            cursor = start + len(word[0])
            starts.append(start)
            seen.append(word.end())
    found = (seen[np.searchsorted(starts, ends[max(at) + 1])] for at in tokens)
    both = zip(tokens, found, strict=True)
    return [len(str(text)) if prompt.item.last in at else count for at, count in both]
