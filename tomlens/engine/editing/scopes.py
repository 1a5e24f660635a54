"""Finds the prompt positions at which an edit acts, from its scope (the user's `at=`).

`Binder` (`binding.py`) calls `locate` for each of a user's edits, such as an ablation. A scope may
list positions, or be a word such as "last". It may also name a *span*, a stretch that a pair names
in its clean and its corrupt prompt. Or the edit was made from the result of a *sweep*, which
patches each place in turn, and its scope is one *column* of that sweep: a token or a span
(`engine/text/columns.py`).
"""

from collections.abc import Sequence

from tomlens.edits.base import Scope
from tomlens.engine.runners.jobs import Positions
from tomlens.engine.text.columns import choose_columns
from tomlens.engine.text.tokens import Prompt, TokenPair
from tomlens.errors import TomlensError

# The values of `at` that mean something in any text, with or without spans. Within the prompt,
# "everywhere" is "all" and "reply" is "last". `Binder` extends those two to the tokens after it.
_PLAIN = ("everywhere", "all", "reply", "last")


def needs_spans(scope: Scope) -> bool:
    """Whether a scope names a span or a sweep's column, which a plain text may not have."""
    return isinstance(scope.at, str) and scope.at not in _PLAIN


def locate(scope: Scope, pairs: Sequence[TokenPair]) -> list[list[Positions]]:
    """Return the scope's positions in each prompt of each pair."""
    if not needs_spans(scope):
        return [[_plain(scope, pair, prompt) for prompt in pair.prompts] for pair in pairs]

    assert isinstance(scope.at, str)
    name = scope.at if scope.column is None else scope.column
    for pair in pairs:
        is_sentence = str(name).startswith("sentence ") and pair.clean.sentences
        is_named = pair.clean.mention(str(name))
        is_plain_text = len(pair.prompts) == 1 and not pair.clean.spans
        if is_plain_text and scope.at != "each" and not (is_sentence or is_named):
            raise TomlensError(
                f"An edit acts at the span {name!r}, but {pair.name} is a plain text with no "
                "spans. Use 'last', 'all', 'reply', 'everywhere' or token positions; or give "
                "intervene, generate or fwd_hooks the pairs= that the text comes from."
            )
    columns = choose_columns(pairs, scope.at, linked=scope.linked)
    if name not in columns.names or (scope.at == "each" and len(columns.names) != scope.columns):
        raise TomlensError(
            f"An edit acts {scope} of a sweep whose stories have another layout than "
            f"{pairs[0].name}. Use stories of that layout, or name a place with at=."
        )
    picked = [of_pair[columns.names.index(name)] for of_pair in columns.by_pair]
    return [[c.clean, c.corrupt][: len(p.prompts)] for c, p in zip(picked, pairs, strict=True)]


def _plain(scope: Scope, pair: TokenPair, prompt: Prompt) -> Positions:
    """Return the positions of a scope that needs no spans: all, the last, or those it lists."""
    length = len(prompt)
    if isinstance(scope.at, str):
        return tuple(range(length)) if scope.at in ("everywhere", "all") else (length - 1,)
    for position in scope.at:
        if not -length <= position < length:
            raise TomlensError(
                f"In {pair.name}: an edit acts at position {position}, but the prompt has "
                f"{length} tokens. Count from 0, or from -1 at the end."
            )
    return tuple(sorted({position % length for position in scope.at}))
