"""Pairs as tokens: prompts, answers, and the tokens of each span."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import Any

from tomlens.engine.adapter import Adapter
from tomlens.engine.edits import Item, Positions, Tokens
from tomlens.engine.prompt_format import Format, render
from tomlens.errors import TomlensError, as_list, naming
from tomlens.stories.items import name_item
from tomlens.stories.pair import Pair, Range, check_pairs, span_ranges, split_shared_words
from tomlens.stories.statement import Statement

# A sentence ends at a line break, or at a stop (with any closing marks) that a space follows.
_SENTENCE = re.compile(
    r"\S.*?(?:(?<!\b[DM][rs])(?<!\bMrs)[.!?][\"'”’)\]]*(?=\s)|[。！？]|$)", re.MULTILINE
)
_OPEN_ENDED = re.compile(r"(\s|[(\[{“‘$£€¥]|\w[-/]|(^|\s)[\"'])\Z")


@dataclass(frozen=True)
class Prompt:
    item: Item
    spans: dict[str, Positions]
    sentences: list[Positions]
    # The text under each token, for labels.
    pieces: list[str]
    # The same, but a character of several tokens is in the first alone, so these join to the text.
    runs: Sequence[str] = ()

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
    def __init__(self, adapter: Adapter, format: Format) -> None:
        self.cfg, self.format = adapter.cfg, format
        self.tokenizer = adapter.model.tokenizer
        if not getattr(self.tokenizer, "is_fast", False):
            raise TomlensError(
                "This model has no tokenizer that gives character offsets. "
                "Give it a Hugging Face fast tokenizer."
            )
        by_default = self.cfg.default_prepend_bos and self.tokenizer.bos_token is not None
        self.bos = by_default if format.bos is None else format.bos
        if format.bos and self.tokenizer.bos_token is None:
            raise TomlensError("This model's tokenizer has no BOS token. Use bos=False.")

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
        *,
        reply: str = "",
        whole: bool = False,
    ) -> TokenPair:
        with naming(f"In {name}"):
            prompt = self.prompt(text, {}, answers, reply=reply, whole=whole)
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
        reply: str = "",
        whole: bool = False,
    ) -> Prompt:
        """The prompt ends where the answers part, unless they are to be scored `whole`.

        `reply` comes before them: in a chat, as the start of the assistant's turn.
        """
        text, shift = render(self.format, self.tokenizer, prompt)
        text += reply
        if not answers:
            tokens, offsets = self._encode(text)
            item = Item(tokens)
        else:
            item, offsets = self._with_answers(text, answers, whole)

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

        def covering(start: int, end: int) -> Positions:
            # The space before a word belongs to the word's token, not to the span before it.
            inner = prompt[start:end]
            start, end = start + shift, start + shift + len(inner.rstrip(" ") or inner)
            return tuple(i for i, (a, b) in enumerate(offsets) if a < end and b > start)

        positions = {name: covering(*where) for name, where in spans.items()}
        for name, covered in positions.items():
            if not covered:
                raise TomlensError(f"span {name!r} covers no token of the prompt. Widen it.")
        sentences = [covering(*found.span()) for found in _SENTENCE.finditer(prompt)]
        if sentences and sentences[-1]:
            # The chat template's tail and words that moved into the prompt belong somewhere too.
            sentences[-1] = tuple(range(sentences[-1][0], len(item.prompt)))
        ends = accumulate((end for _, end in offsets), max, initial=0)
        runs = [text[start:end] for start, end in pairwise(ends)]
        return Prompt(item, positions, sentences, [text[max(a, 0) : b] for a, b in offsets], runs)

    def words(self, prompt: Prompt) -> list[str]:
        """A token that is only part of a character shows the whole character."""
        decoded = self.tokenizer.batch_decode([[token] for token in prompt.item.prompt])
        both = zip(decoded, prompt.pieces, strict=True)
        return [piece if piece and "\ufffd" in word else word for word, piece in both]

    def bare_words(self, tokens: Iterable[int]) -> list[str]:
        """Each token alone, without spaces and in lower case."""
        return [word.strip().lower() for word in self.tokenizer.batch_decode([[t] for t in tokens])]

    def render(self, prompt: str) -> tuple[str, int]:
        return render(self.format, self.tokenizer, prompt)

    def first_tokens(self, prompt: str, answers: Sequence[str]) -> list[int]:
        """The token that each answer begins with, where it follows this prompt."""
        end = self.render(prompt)[0][-40:]
        firsts = []
        for answer in answers:
            tokens, offsets = self._encode(_join(end, answer.strip()))
            firsts.append(
                next(t for t, (_, to) in zip(tokens, offsets, strict=True) if to > len(end))
            )
        return firsts

    def is_one_token(self, word: str) -> bool:
        return len(self._encode(f"the {word}")[0]) == len(self._encode("the")[0]) + 1

    def continuation(self, prompt: Tokens, new: Sequence[int]) -> str:
        """Decoded after the prompt's end, since SentencePiece drops a text's leading space."""
        before, whole = (
            self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            for tokens in (list(prompt[-8:]), [*prompt[-8:], *new])
        )
        return whole[len(before) :]

    def _with_answers(
        self, text: str, options: Sequence[str], whole: bool
    ) -> tuple[Item, list[Range]]:
        shared, rests = (
            ("", tuple(map(str.strip, options))) if whole else split_shared_words(*options)
        )
        text = text.rstrip(" ")
        if shared:
            text = _join(text, shared)
            wholes = [text + rest for rest in rests]
        else:
            wholes = [_join(text, rest) for rest in rests]
        if not text and not self.bos and self.format.bos is None:
            # A whole sentence needs something to follow, also in a model that adds no BOS.
            text = self.tokenizer.bos_token or ""
            wholes = [text + sentence for sentence in wholes]
        encoded, (offsets, *_) = zip(*map(self._encode, wholes), strict=True)
        # A token that reaches past the prompt, or that differs with the answer, is the answer's.
        in_prompt = (
            len(set(tokens)) == 1 and end <= len(text)
            for (_, end), *tokens in zip(offsets, *encoded, strict=False)
        )
        length = len(list(takewhile(bool, in_prompt)))
        answers = tuple(tokens[length:] for tokens in encoded)
        if len(set(answers)) < len(answers) or not all(answers):
            raise TomlensError("the answer and the foil have the same tokens. Make them differ.")
        return Item(encoded[0][:length], answers), offsets[:length]

    def _encode(self, text: str) -> tuple[Tokens, list[Range]]:
        """As `model.to_tokens`, but with offsets, one BOS at most, and no truncation."""
        bos = self.tokenizer.bos_token
        add_bos = self.bos and bos is not None and not text.startswith(bos)
        # Where the tokenizer adds none, TransformerLens writes BOS into the text. That is not
        # the same: SentencePiece then gives the first word no leading space.
        lead = bos if add_bos and not self.cfg.tokenizer_prepends_bos else ""
        encoded = self.tokenizer(
            lead + text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = tuple(encoded["input_ids"])
        offsets = [(start - len(lead), end - len(lead)) for start, end in encoded["offset_mapping"]]
        if add_bos and not lead:
            return (self.tokenizer.bos_token_id, *tokens), [(0, 0), *offsets]
        return tokens, offsets


def _join(text: str, answer: str) -> str:
    """A space between them, unless writing would have none there."""
    unspaced_script = any(unicodedata.east_asian_width(c) in "WF" for c in text[-1:])
    is_hangul = "가" <= text[-1:] <= "힣"
    closes = re.match(r"[.,;:!?]+$|['’](s|d|m|t|ll|re|ve)\b", answer)
    attached = not text or _OPEN_ENDED.search(text) or closes or (unspaced_script and not is_hangul)
    return text + ("" if attached else " ") + answer
