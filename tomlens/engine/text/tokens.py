"""Tokenizes texts and pairs: their prompts, their answers, and the tokens of each span.

A `Pair` is a clean and a corrupt prompt, with the *answer* that is right after the first and the
*foil* that it is compared with. A *span* is a named range of a prompt's characters. Each call of an
analysis has one `Encoder`, which turns pairs into `TokenPair`s, after `chat.py` has applied any
chat template.

Prompt and answer are tokenized together and split afterwards, because a tokenizer may cut a word
differently when it stands alone. Their tokens make an `Item`, which is what the runners (the code
that runs the model) take.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise, product, takewhile
from typing import Any

from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Item, Positions, Tokens, shared_length
from tomlens.engine.runners.metrics import disjoint
from tomlens.engine.text.chat import Rendered, Renderer
from tomlens.engine.text.control_tokens import ControlTokens
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, naming
from tomlens.stories.answers import answer_strings
from tomlens.stories.conversation import (
    Conversation,
    Text,
    as_prompt,
    check_prompt,
    is_messages,
    list_prompts,
    matched_turns,
    turn_ranges,
    without_roles,
)
from tomlens.stories.items import check_unicode, name_item
from tomlens.stories.pair import Pair, Range, check_pairs, span_ranges, split_shared_words
from tomlens.stories.sentences import SENTENCE, WORD
from tomlens.stories.statement import Statement, statement_ranges
from tomlens.stories.views import last_mention

# How a user names a sentence by its number.
SENTENCE_NAME = re.compile(r"sentence ([1-9]\d*)")


@dataclass(frozen=True)
class Prompt:
    """One tokenized prompt, with what is known about the text of its tokens.

    Attributes:
        item: Its tokens and answers, as a runner takes them.
        spans: The positions of each named span, and of each turn of a conversation.
        sentences: The positions of each sentence.
        token_texts: The text under each token, for labels.
        disjoint_texts: As `token_texts`, but a character that takes several tokens is in the first
            alone, so that these join to the whole text.
        shared: How many of its last tokens are words that both answers begin with.
        mention: Gives the positions of the last mention of a character, or () if there is none. It
            takes a key of the item's `meta`, such as "name2", or a capitalised name.
    """

    item: Item
    spans: dict[str, Positions]
    sentences: list[Positions]
    token_texts: list[str]
    disjoint_texts: Sequence[str] = ()
    shared: int = 0
    mention: Callable[[str], Positions] = field(default=lambda _: (), compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.item.prompt)

    def named(self, name: str) -> Positions:
        """The positions of a numbered sentence or of a character's last mention, or else ()."""
        if found := SENTENCE_NAME.fullmatch(name):
            return next(iter(self.read_sentences[int(found[1]) - 1 :]), ())
        return self.mention(name)

    @property
    def read_sentences(self) -> list[Positions]:
        """The sentences that the template has left in. A text with none is one sentence."""
        return [tokens for tokens in self.sentences if tokens] or [tuple(range(len(self)))]


@dataclass(frozen=True)
class TokenPair:
    """A tokenized pair, with the name that errors call it by.

    A single text is a pair whose two prompts are the same object, so that it can be treated alike.
    """

    clean: Prompt
    corrupt: Prompt
    name: str

    @property
    def spans(self) -> dict[str, tuple[Positions, Positions]]:
        """The positions of the spans that both prompts have, in the clean and the corrupt one.

        The cases of `methods/causal` may name a span in one prompt only. Those are left out.
        """
        theirs = self.corrupt.spans
        return {name: (at, theirs[name]) for name, at in self.clean.spans.items() if name in theirs}

    @property
    def prompts(self) -> list[Prompt]:
        """The clean and the corrupt prompt or, for a single text, its one prompt."""
        return [self.clean] if self.clean is self.corrupt else [self.clean, self.corrupt]


class Encoder:
    """Tokenizes texts and pairs for one model, in one `Format`.

    Attributes:
        render: Writes a prompt as the text that the model reads.
        is_chat: Whether the format asks for the chat template, or a conversation has been given it.
    """

    def __init__(self, view: ModelView, format: Format) -> None:
        self._note_length = view.note_length
        self.cfg, self.format, self.is_chat = view.cfg, format, format.chat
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
        """Whether a text is to begin with BOS, given whether it is a templated conversation."""
        if is_templated and self.format.bos is None:
            return self.render.writes_bos
        by_default = self.cfg.default_prepend_bos and self.tokenizer.bos_token is not None
        return by_default if self.format.bos is None else self.format.bos

    def items(self, items: Any) -> list[TokenPair]:
        """Tokenize a user's texts, conversations, statements (labelled texts) or pairs."""
        listed = list_prompts(items)
        if listed and all(isinstance(one, str | Statement) or is_messages(one) for one in listed):
            return [self._text(item, f"item {index}") for index, item in enumerate(listed)]
        return self.pairs(check_pairs(listed))

    def _text(self, item: Text | Statement, name: str) -> TokenPair:
        """Tokenize a text, or a statement with its spans."""
        if not isinstance(item, Statement):
            return self.lone(item, name)
        with naming(f"In {name}"):
            spans = _with_turns(turn_ranges(item.text), statement_ranges(item))
            prompt = self.prompt(item.text, spans, meta=item.meta)
        return TokenPair(prompt, prompt, name)

    def lone(self, text: Text, name: str, answers: Sequence[str] = (), **options: Any) -> TokenPair:
        """Tokenize a single text, whose only spans are its turns. `prompt` has the options."""
        text = as_prompt(text)
        with naming(f"In {name}"):
            prompt = self.prompt(text, turn_ranges(text), answers, **options)
        return TokenPair(prompt, prompt, name)

    def pairs(self, pairs: Sequence[Pair], *, with_answers: bool = True) -> list[TokenPair]:
        """Tokenize pairs with their spans and, unless `with_answers` is False, their answers."""
        encoded = []
        for index, pair in enumerate(pairs):
            name, right = name_item(index, pair), answer_strings(pair.answer)
            ranges = _with_turns(matched_turns(pair.clean, pair.corrupt), span_ranges(pair))
            answers = (*right, *answer_strings(pair.foil)) if with_answers else ()
            encode = partial(self.prompt, answers=answers, accepted=len(right), meta=pair.meta)
            with naming(f"In {name}"):
                clean, corrupt = (
                    encode(text, {n: r[side] for n, r in ranges.items()})
                    for side, text in enumerate((pair.clean, pair.corrupt))
                )
                if clean.item.prompt == corrupt.item.prompt:
                    raise TomlensError("both prompts have identical tokens. Change one of them.")
            encoded.append(TokenPair(clean, corrupt, name))
        return encoded

    def prompt(
        self,
        prompt: Text,
        spans: dict[str, Range],
        answers: Sequence[str] = (),
        *,
        accepted: int | None = None,
        reply: str | None = None,
        whole: bool = False,
        is_scored: bool = False,
        is_trace: bool = False,
        meta: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Tokenize one prompt together with its answers, and find its spans and sentences.

        Args:
            prompt: The prompt's text, or its messages.
            spans: The range of characters of each named span.
            answers: The answers to score. Words that all of them begin with move into the prompt.
            accepted: For a pair, how many of the first answers are right. The rest are its foils.
                None means that each answer is an option of its own.
            reply: Text before the answers: in a chat, the start of the assistant's turn.
            whole: Leave the answers whole, so that their shared words are scored too.
            is_scored: Whether an answer will follow, although none is given here.
            is_trace: Whether `reply` is the model's own continuation of its generation prompt.
            meta: That of the pair or statement, whose keys may name characters.
        """
        if not isinstance(prompt, str):
            check_prompt("the prompt", prompt)
        self.is_chat |= isinstance(prompt, Conversation)
        check_unicode([prompt, *answers])
        is_scored = is_scored or bool(answers)
        rendered = self.render(prompt, reply, is_scored=is_scored, is_trace=is_trace)
        text = rendered.text
        if answers:
            item, offsets, text = self._with_answers(rendered, answers, whole, accepted)
        else:
            tokens, offsets = self._encode(rendered, text.rstrip(" ") if is_scored else text)
            item = Item(tokens)

        if not item.prompt:
            raise TomlensError(
                "the prompt has no tokens of its own. Make it longer, or use bos=True."
            )
        length = len(item.prompt) + max((len(answer) - 1 for answer in item.answers), default=0)
        self._note_length(length)
        if length > self.cfg.n_ctx:
            raise TomlensError(
                f"the text is {length} tokens, longer than the model's context of "
                f"{self.cfg.n_ctx}. Shorten it."
            )

        # Starts and ends rise from token to token, so a range of characters is found by bisection.
        starts = [start for start, _ in offsets]
        ends = list(accumulate((end for _, end in offsets), max, initial=0))
        words = without_roles(prompt)

        def covering(start: int, end: int) -> Positions:
            """Return the positions of the tokens that overlap these characters of the prompt."""
            # The space before a word belongs to the word's token, not to the span before it.
            inner = words[start:end]
            ranges = rendered.locate(start, start + len(inner.rstrip(" ") or inner))
            found = (range(bisect_right(ends, a) - 1, bisect_left(starts, b)) for a, b in ranges)
            return tuple(sorted(set().union(*found)))

        def mention(name: str) -> Positions:
            word = (meta or {}).get(name, "" if name[:1].islower() else name)
            found = last_mention(prompt, word) if isinstance(word, str) and word else None
            return covering(*found) if found else ()

        positions = {name: covering(*where) for name, where in spans.items()}
        for name, covered in list(positions.items()):
            if not covered and spans[name] == turn_ranges(prompt).get(name):
                del positions[name]  # the template removed all its words, which has been warned of
            elif not covered:
                raise TomlensError(f"span {name!r} covers no token of the prompt. Widen it.")
        sentences = [covering(*found.span()) for found in SENTENCE.finditer(words)]
        if sentences and sentences[-1]:
            # The last sentence also gets the template's tail, and words that the answers share.
            is_reply = len(rendered.segments) > 1 and len(sentences) > 1 and sentences[-2]
            first = sentences[-2][-1] + 1 if is_reply else sentences[-1][0]
            sentences[-1] = tuple(range(first, len(item.prompt)))
        disjoint_texts = [text[start:end] for start, end in pairwise(ends)]
        token_texts, own = [text[max(a, 0) : b] for a, b in offsets], len(rendered.text.rstrip(" "))
        shared = sum(end > own for _, end in offsets) if answers and own else 0
        return Prompt(item, positions, sentences, token_texts, disjoint_texts, shared, mention)

    def words(self, prompt: Prompt) -> list[str]:
        """Return each token as text. One that is part of a character shows the whole character."""
        decoded = self.tokenizer.batch_decode([[token] for token in prompt.item.prompt])
        both = zip(decoded, prompt.token_texts, strict=True)
        return [piece if piece and "\ufffd" in word else word for word, piece in both]

    def bare_words(self, tokens: Iterable[int]) -> list[str]:
        """Return each token as text, without spaces and in lower case."""
        return [word.strip().lower() for word in self.tokenizer.batch_decode([[t] for t in tokens])]

    def first_tokens(self, prompt: str, answers: Sequence[str]) -> list[int]:
        """Return the token that each answer begins with when it follows this prompt."""
        rendered, firsts = self.render(prompt, is_scored=True), []
        end = len(rendered.text.rstrip(" "))
        for answer in answers:
            tokens, offsets = self._encode(rendered, rendered.with_answer(answer.strip()))
            firsts.append(next(t for t, (_, to) in zip(tokens, offsets, strict=True) if to > end))
        return firsts

    def is_one_token(self, word: str) -> bool:
        """Whether a word is a single token when it follows another word."""
        alone, after = (len(self._controls.encode(text, ())[0]) for text in ("the", f"the {word}"))
        return after == alone + 1

    def continuation(self, prompt: Tokens, new: Sequence[int]) -> str:
        """Decode new tokens after the prompt's end, since SentencePiece drops a leading space."""
        before, whole = (
            self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            for tokens in (list(prompt[-8:]), [*prompt[-8:], *new])
        )
        return whole[len(before) :]

    def _with_answers(
        self, rendered: Rendered, options: Sequence[str], whole: bool, accepted: int | None
    ) -> tuple[Item, list[Range], str]:
        """Tokenize the text with each answer, and split the tokens into prompt and answers.

        Returns the item, the offsets of its prompt's tokens, and the text that they point into.
        """
        stripped = tuple(map(str.strip, options))
        shared, rests = ("", stripped) if whole else split_shared_words(*options)
        if not rendered.text.strip(" ") and not shared and self.format.bos is None:
            # A whole sentence needs something to follow, also in a model that adds no BOS.
            rendered = Rendered(self.tokenizer.bos_token or "", (), (), is_at_reply=True)
        text = rendered.with_answer(shared) if shared else rendered.text.rstrip(" ")
        wholes = [text + rest if shared else rendered.with_answer(rest) for rest in rests]
        # An answer that is one control token, such as end-of-text, means that token.
        literal = [rest.strip() not in self._controls for rest in rests]
        encoded, offsets = zip(*map(partial(self._encode, rendered), wholes, literal), strict=True)
        # A token that reaches past the prompt, or that differs with the answer, is the answer's.
        in_prompt = (
            len(set(tokens)) == 1 and end <= len(text)
            for (_, end), *tokens in zip(offsets[0], *encoded, strict=False)
        )
        length = len(list(takewhile(bool, in_prompt)))
        answers = tuple(tokens[length:] for tokens in encoded)
        sides = [[n] for n in range(len(answers))]
        if accepted is not None and all(answers):
            # The chance of "box" includes that of "box lid", so the longer one is not scored.
            sets = range(accepted), range(accepted, len(answers))
            sides = [[own[n] for n in disjoint([answers[n] for n in own])] for own in sets]
        kept = [n for side in sides for n in side]
        if len({answers[n] for n in kept}) < len(kept) or not all(answers):
            raise TomlensError("the answer and the foil have the same tokens. Make them differ.")

        # Right and wrong are judged on equally many words of each answer. Count their tokens.
        # All strings of a set lose as many words as the shortest of them has too many.
        words = [[word.end() for word in WORD.finditer(one, len(text))] for one in wholes]
        fewest = [min(len(words[n]) for n in side) for side in sides]
        compared = tuple(
            max(1, sum(start < words[n][min(fewest) - own - 1] for start, _ in offsets[n][length:]))
            for side, own in zip(sides, fewest, strict=True)
            for n in side
        )
        scored = tuple(answers[n] for n in kept)
        item = Item(encoded[0][:length], scored, (), compared, len(sides[0]))
        if accepted is not None and len(kept) > 2 and _overlap(item):
            item = replace(item, compared=tuple(map(len, scored)))
        return item, offsets[0][:length], text

    def _encode(
        self, rendered: Rendered, text: str, is_literal: bool = True
    ) -> tuple[Tokens, list[Range]]:
        """Tokenize as `model.to_tokens` does, but with offsets, one BOS at most and no truncation.

        `text` is the rendered text, perhaps with an answer. If `is_literal`, no control token is
        read in that answer.
        """
        bos = self.tokenizer.bos_token
        add_bos = self.has_bos(rendered.is_templated) and not text.startswith(bos)
        # Where the tokenizer adds none, TransformerLens writes BOS into the text. That is not
        # the same: SentencePiece then gives the first word no leading space.
        lead = bos if add_bos and not self.cfg.tokenizer_prepends_bos else ""
        answer = len(rendered.text), len(text)
        literal = [*rendered.literal, answer] if is_literal else rendered.literal
        shifted = [(start + len(lead), end + len(lead)) for start, end in literal]
        tokens, offsets = self._controls.encode(lead + text, shifted)
        offsets = [(start - len(lead), end - len(lead)) for start, end in offsets]
        if add_bos and not lead:
            return (self.tokenizer.bos_token_id, *tokens), [(0, 0), *offsets]
        return tuple(tokens), offsets


def check_answers_differ(pair: TokenPair) -> None:
    """Refuse an answer that is the beginning of the other, since it could never be less likely."""
    if any(prompt.item.compared and _overlap(prompt.item) for prompt in pair.prompts):
        raise TomlensError(
            f"In {pair.name}: the tokens of one answer begin the other, so the shorter would "
            "always win. End both with a full stop, as in 'box.' and 'boxes.'."
        )


def _overlap(item: Item) -> bool:
    """Whether an answer begins a foil, or a foil an answer, in the tokens that are compared."""
    cut = [answer[:n] for answer, n in zip(item.answers, item.compared, strict=True)]
    both = product(cut[: item.accepted], cut[item.accepted :])
    return any(shared_length(a, b) == min(len(a), len(b)) for a, b in both)


def _with_turns(turns: Mapping[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    """Add a conversation's turns to the user's spans, in order of where they begin.

    Both are ranges of one prompt, or both are pairs of ranges. A span may take a turn's name.
    """

    def start(where: Any) -> int:
        return start(where[0]) if isinstance(where, tuple) else where

    return dict(sorted({**turns, **named}.items(), key=lambda s: start(s[1]))) if turns else named
