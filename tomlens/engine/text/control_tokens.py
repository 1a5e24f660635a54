"""Tokenizes so that "</s>" in a user's words stays text, while a template's is a control token.

A *control token* is one of a tokenizer's special tokens. `Encoder` (`tokens.py`) gives the text
with its *literal* ranges, the characters that are the user's own words. If such a range spells a
control token, a copy of the tokenizer is used that reads all control tokens as plain text. The real
ones, outside those ranges, are first replaced by aliases that this copy knows as tokens.
"""

import re
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

from tokenizers import AddedToken

from tomlens.stories.pair import Range

# The start of Unicode's private-use characters. A control token's alias has one of them in place of
# its first character, so it has the same length and offsets stay right.
_PRIVATE_USE = 0xF0000


class ControlTokens:
    """A tokenizer's special tokens, such as BOS and the marks of a chat's turns."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._tokens = {number: token for number, token in added.items() if token.special}
        self._texts = tuple(sorted((t.content for t in self._tokens.values()), key=len)[::-1])

    def __contains__(self, text: str) -> bool:
        return text in self._texts

    def begins(self, text: str) -> bool:
        """Whether a text begins with a control token, other than an end-of-text that is not BOS."""
        eos = self._tokenizer.eos_token
        is_end = eos not in (None, self._tokenizer.bos_token) and text.startswith(eos)
        return text.startswith(self._texts) and not is_end

    def ends(self, text: str) -> bool:
        """Whether a text ends with a control token."""
        return text.endswith(self._texts)

    def encode(self, text: str, literal: Sequence[Range]) -> tuple[list[int], list[Range]]:
        """Return a text's tokens and their offsets, with no control token in `literal` ranges."""
        if not any(self._pattern.search(text, *where) for where in literal):
            encoded = self._tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            return encoded["input_ids"], encoded["offset_mapping"]

        def alias(found: re.Match[str]) -> str:
            is_literal = any(start < found.end() and found.start() < end for start, end in literal)
            return found[0] if is_literal else self._aliases[found[0]]

        splitter, real = self._splitter
        encoded = splitter.encode(self._pattern.sub(alias, text), add_special_tokens=False)
        return [real.get(token, token) for token in encoded.ids], encoded.offsets

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._texts)) or "(?!)")

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {text: chr(_PRIVATE_USE + n) + text[1:] for n, text in enumerate(self._texts)}

    @cached_property
    def _splitter(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer that spells out control tokens, and knows each by an alias.

        The text is still tokenized in one call, so the spaces around a control token are treated
        as the model's own tokenizer treats them. The second value maps aliases to real tokens.
        """
        splitter = deepcopy(self._tokenizer.backend_tokenizer)
        splitter.no_truncation()
        splitter.no_padding()
        splitter.encode_special_tokens = True
        aliases = {
            number: AddedToken(
                self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
            )
            for number, t in self._tokens.items()
        }
        splitter.add_tokens(list(aliases.values()))
        return splitter, {splitter.token_to_id(a.content): number for number, a in aliases.items()}
