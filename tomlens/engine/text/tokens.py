"""Pairs as tokens: prompts, answers, and the tokens of each span."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import Any

from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Item, Positions, Tokens, shared_length
from tomlens.engine.text.chat import Rendered, Renderer
from tomlens.engine.text.control_tokens import ControlTokens
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, as_list, naming
from tomlens.stories.items import check_unicode, name_item
from tomlens.stories.pair import Pair, Range, check_pairs, span_ranges, split_shared_words
from tomlens.stories.sentences import WORD
from tomlens.stories.statement import Statement

# A sentence ends at a line break, or at a stop (with any closing marks) that a space follows.
_SENTENCE = re.compile(
    r"\S.*?(?:(?<!\b[DM][rs])(?<!\bMrs)[.!?][\"'”’)\]]*(?=\s)|[。！？]|$)", re.MULTILINE
)


@dataclass(frozen=True)
class Prompt:
    item: Item
    spans: dict[str, Positions]
    sentences: list[Positions]
    # The text under each token, for labels.
    pieces: list[str]
    # The same, but a character of several tokens is in the first alone, so these join to the text.
    runs: Sequence[str] = ()
    # How many of the last tokens are words that both answers begin with.
    shared: int = 0

    def __len__(self) -> int:
        return len(self.item.prompt)


@dataclass(frozen=True)
class TokenPair:
    """A lone text stands beside itself, so that it gets its columns as a pair does."""

    clean: Prompt
    corrupt: Prompt
    name: str

    @property
    def spans(self) -> dict[str, tuple[Positions, Positions]]:
        """Those that both prompts have: a case may name a span in one prompt only."""
        theirs = self.corrupt.spans
        return {name: (at, theirs[name]) for name, at in self.clean.spans.items() if name in theirs}

    @property
    def prompts(self) -> list[Prompt]:
        return [self.clean] if self.clean is self.corrupt else [self.clean, self.corrupt]


class Encoder:
    def __init__(self, view: ModelView, format: Format) -> None:
        self.cfg, self.format = view.cfg, format
        self.tokenizer = view.model.tokenizer
        if not getattr(self.tokenizer, "is_fast", False):
            raise TomlensError(
                "This model has no tokenizer that gives character offsets. "
                "Give it a Hugging Face fast tokenizer."
            )
        if format.bos and self.tokenizer.bos_token is None:
            raise TomlensError("This model's tokenizer has no BOS token. Use bos=False.")
        self._controls = ControlTokens(self.tokenizer)
        self.render = Renderer(format, self.tokenizer, self._controls)

    def has_bos(self, is_templated: bool) -> bool:
        """Whether a text is to begin with BOS."""
        if is_templated and self.format.bos is None:
            return self.render.writes_bos
        by_default = self.cfg.default_prepend_bos and self.tokenizer.bos_token is not None
        return by_default if self.format.bos is None else self.format.bos

    def items(self, items: Any) -> list[TokenPair]:
        """Texts, statements or pairs."""
        listed = as_list(items)
        if listed and all(isinstance(item, str | Statement) for item in listed):
            texts = [item if isinstance(item, str) else item.text for item in listed]
            return [self.lone(text, f"item {index}") for index, text in enumerate(texts)]
        return self.pairs(check_pairs(listed))

    def lone(
        self,
        text: str,
        name: str,
        answers: Sequence[str] = (),
        **options: Any,
    ) -> TokenPair:
        """One text with no spans. The options are those of `prompt`."""
        with naming(f"In {name}"):
            prompt = self.prompt(text, {}, answers, **options)
        return TokenPair(prompt, prompt, name)

    def pairs(self, pairs: Sequence[Pair], *, with_answers: bool = True) -> list[TokenPair]:
        encoded = []
        for index, pair in enumerate(pairs):
            name, ranges = name_item(index, pair), span_ranges(pair)
            answers = (pair.answer, pair.foil) if with_answers else ()
            with naming(f"In {name}"):
                clean, corrupt = (
                    self.prompt(text, {n: r[side] for n, r in ranges.items()}, answers)
                    for side, text in enumerate((pair.clean, pair.corrupt))
                )
                if clean.item.prompt == corrupt.item.prompt:
                    raise TomlensError("both prompts have identical tokens. Change one of them.")
            encoded.append(TokenPair(clean, corrupt, name))
        return encoded

    def prompt(
        self,
        prompt: str,
        spans: dict[str, Range],
        answers: Sequence[str] = (),
        *,
        reply: str | None = None,
        whole: bool = False,
        is_scored: bool = False,
        is_trace: bool = False,
    ) -> Prompt:
        """The prompt ends where the answers part, unless they are to be scored `whole`.

        `reply` comes before them: in a chat, as the start of the assistant's turn. `is_scored`
        says that an answer will follow though none is given. See `Renderer`.
        """
        check_unicode([prompt, *answers])
        rendered = self.render(
            prompt, reply, is_scored=is_scored or bool(answers), is_trace=is_trace
        )
        text = rendered.text
        if answers:
            item, offsets, text = self._with_answers(rendered, answers, whole)
        else:
            tokens, offsets = self._encode(rendered, text.rstrip(" ") if is_scored else text)
            item = Item(tokens)

        if not item.prompt:
            raise TomlensError(
                "the prompt has no tokens of its own. Make it longer, or use bos=True."
            )
        length = len(item.prompt) + max((len(answer) - 1 for answer in item.answers), default=0)
        if length > self.cfg.n_ctx:
            raise TomlensError(
                f"the text is {length} tokens, longer than the model's context of "
                f"{self.cfg.n_ctx}. Shorten it."
            )

        # Both rise from token to token, so a range of characters is found by bisection.
        starts = [start for start, _ in offsets]
        ends = list(accumulate((end for _, end in offsets), max, initial=0))

        def covering(start: int, end: int) -> Positions:
            # The space before a word belongs to the word's token, not to the span before it.
            inner = prompt[start:end]
            ranges = rendered.locate(start, start + len(inner.rstrip(" ") or inner))
            return tuple(
                position
                for first, last in ranges
                for position in range(bisect_right(ends, first) - 1, bisect_left(starts, last))
            )

        positions = {name: covering(*where) for name, where in spans.items()}
        for name, covered in positions.items():
            if not covered:
                raise TomlensError(f"span {name!r} covers no token of the prompt. Widen it.")
        sentences = [covering(*found.span()) for found in _SENTENCE.finditer(prompt)]
        if sentences and sentences[-1]:
            # The chat template's tail and words that moved into the prompt belong somewhere too.
            is_reply = len(rendered.pieces) > 1 and len(sentences) > 1 and sentences[-2]
            first = sentences[-2][-1] + 1 if is_reply else sentences[-1][0]
            sentences[-1] = tuple(range(first, len(item.prompt)))
        runs = [text[start:end] for start, end in pairwise(ends)]
        pieces, own = [text[max(a, 0) : b] for a, b in offsets], len(rendered.text.rstrip(" "))
        shared = sum(end > own for _, end in offsets) if answers and own else 0
        return Prompt(item, positions, sentences, pieces, runs, shared)

    def words(self, prompt: Prompt) -> list[str]:
        """A token that is only part of a character shows the whole character."""
        decoded = self.tokenizer.batch_decode([[token] for token in prompt.item.prompt])
        both = zip(decoded, prompt.pieces, strict=True)
        return [piece if piece and "\ufffd" in word else word for word, piece in both]

    def bare_words(self, tokens: Iterable[int]) -> list[str]:
        """Each token alone, without spaces and in lower case."""
        return [word.strip().lower() for word in self.tokenizer.batch_decode([[t] for t in tokens])]

    def first_tokens(self, prompt: str, answers: Sequence[str]) -> list[int]:
        """The token that each answer begins with, where it follows this prompt."""
        rendered, firsts = self.render(prompt, is_scored=True), []
        end = len(rendered.text.rstrip(" "))
        for answer in answers:
            tokens, offsets = self._encode(rendered, rendered.with_answer(answer.strip()))
            firsts.append(next(t for t, (_, to) in zip(tokens, offsets, strict=True) if to > end))
        return firsts

    def is_one_token(self, word: str) -> bool:
        alone, after = (len(self._controls.encode(text, ())[0]) for text in ("the", f"the {word}"))
        return after == alone + 1

    def continuation(self, prompt: Tokens, new: Sequence[int]) -> str:
        """Decoded after the prompt's end, since SentencePiece drops a text's leading space."""
        before, whole = (
            self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            for tokens in (list(prompt[-8:]), [*prompt[-8:], *new])
        )
        return whole[len(before) :]

    def _with_answers(
        self, rendered: Rendered, options: Sequence[str], whole: bool
    ) -> tuple[Item, list[Range], str]:
        """The item, the offsets of its prompt's tokens, and the text that they point into."""
        shared, rests = (
            ("", tuple(map(str.strip, options))) if whole else split_shared_words(*options)
        )
        if not rendered.text.strip(" ") and not shared and self.format.bos is None:
            # A whole sentence needs something to follow, also in a model that adds no BOS.
            rendered = Rendered(self.tokenizer.bos_token or "", (), (), is_at_reply=True)
        text = rendered.with_answer(shared) if shared else rendered.text.rstrip(" ")
        wholes = [text + rest if shared else rendered.with_answer(rest) for rest in rests]
        encoded, offsets = zip(
            *(
                # An answer that is one control token, such as end-of-text, means that token.
                self._encode(rendered, one, rest.strip() not in self._controls)
                for one, rest in zip(wholes, rests, strict=True)
            ),
            strict=True,
        )
        # A token that reaches past the prompt, or that differs with the answer, is the answer's.
        in_prompt = (
            len(set(tokens)) == 1 and end <= len(text)
            for (_, end), *tokens in zip(offsets[0], *encoded, strict=False)
        )
        length = len(list(takewhile(bool, in_prompt)))
        answers = tuple(tokens[length:] for tokens in encoded)
        if len(set(answers)) < len(answers) or not all(answers):
            raise TomlensError("the answer and the foil have the same tokens. Make them differ.")

        words = [[word.end() for word in WORD.finditer(one, len(text))] for one in wholes]
        fewest = min(map(len, words))
        compared = tuple(
            max(1, sum(start < ends[fewest - 1] for start, _ in of_answer[length:]))
            for ends, of_answer in zip(words, offsets, strict=True)
        )
        return Item(encoded[0][:length], answers, (), compared), offsets[0][:length], text

    def _encode(
        self, rendered: Rendered, text: str, is_literal: bool = True
    ) -> tuple[Tokens, list[Range]]:
        """Tokenize the rendered text, perhaps with an answer, which `is_literal` keeps as text.

        As `model.to_tokens`, but with offsets, one BOS at most, and no truncation.
        """
        bos = self.tokenizer.bos_token
        add_bos = self.has_bos(rendered.is_templated) and not text.startswith(bos)
        # Where the tokenizer adds none, TransformerLens writes BOS into the text. That is not
        # the same: SentencePiece then gives the first word no leading space.
        lead = bos if add_bos and not self.cfg.tokenizer_prepends_bos else ""
        literal = [*rendered.literal, *[(len(rendered.text), len(text))] * is_literal]
        tokens, offsets = self._controls.encode(
            lead + text, [(start + len(lead), end + len(lead)) for start, end in literal]
        )
        offsets = [(start - len(lead), end - len(lead)) for start, end in offsets]
        if add_bos and not lead:
            return (self.tokenizer.bos_token_id, *tokens), [(0, 0), *offsets]
        return tuple(tokens), offsets


def check_answers_differ(pair: TokenPair) -> None:
    """Refuse an answer that is the beginning of the other, since it could never be less likely."""
    for item in (prompt.item for prompt in pair.prompts if prompt.item.compared):
        first, second = (a[:n] for a, n in zip(item.answers, item.compared, strict=True))
        if shared_length(first, second) == min(len(first), len(second)):
            raise TomlensError(
                f"In {pair.name}: the tokens of one answer begin the other, so the shorter would "
                "always win. End both with a full stop, as in 'box.' and 'boxes.'."
            )
