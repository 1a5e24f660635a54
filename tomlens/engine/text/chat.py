"""The text that a model reads for a prompt, with or without its chat template.

`Encoder` (`tokens.py`) calls `Renderer` before it tokenizes. The result also says where the
prompt's own characters ended up, so that named parts of the prompt can still be found, and which
ranges are the user's words, in which a special (*control*) token such as "</s>" is plain text.

One rule decides the text of a chat: it is what the model's own template writes for the finished
conversation, cut off where the answer begins. The template's *generation prompt*, the text that it
adds to invite a reply, is used only where the model is to write its whole turn. It is not always
what stands before an answer: it may open a thinking block, or lack the mark of gpt-oss's channel
for final answers.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from tomlens.engine.text.control_tokens import ControlTokens
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError
from tomlens.stories.pair import Range
from tomlens.stories.replies import open_thinking
from tomlens.stories.sentences import join, unfinished_start

# Stand-ins for the turns' words. Rendering them shows what a template writes around each turn.
_SYSTEM, _USER, _ANSWER = "TOMLENSSYSTEM", "TOMLENSPROMPT", "TOMLENSANSWER"
_DATE_CODE = re.compile(r"%-?[aAbBcdDeFHIjmMpSTxXyYzZ]")


class Segment(NamedTuple):
    """A stretch of the prompt, and where it is in the rendered text.

    The prompt's characters from `start` to `end` stand `shift` places later in the rendered text.
    """

    start: int
    end: int
    shift: int


class Rendered(NamedTuple):
    """The text that the model reads for a prompt, and where the prompt's own words are in it.

    Attributes:
        segments: The prompt's segments: the user's turn, and any part that begins the assistant's.
        literal: The ranges that are the user's words, in which "</s>" is no control token.
        is_templated: Whether it is a conversation, which gets BOS only if the template writes one.
        is_at_reply: Whether the assistant's words begin right at its end, so that the template has
            set the spacing.
    """

    text: str
    segments: Sequence[Segment]
    literal: Sequence[Range]
    is_templated: bool = False
    is_at_reply: bool = False

    def with_answer(self, answer: str) -> str:
        """Return the text followed by an answer, with the right spacing between them."""
        return self.text + answer if self.is_at_reply else join(self.text.rstrip(" "), answer)

    def locate(self, start: int, end: int) -> list[Range]:
        """Return where a range of the prompt is in the text: two ranges if it spans two turns."""
        parts = ((max(start, p.start) + p.shift, min(end, p.end) + p.shift) for p in self.segments)
        return [(first, last) for first, last in parts if first < last]


class Renderer:
    """Writes a prompt as the text that the model reads, by a `Format` and the chat template."""

    def __init__(self, format: Format, tokenizer: Any, controls: ControlTokens) -> None:
        self._format, self._tokenizer, self._controls = format, tokenizer, controls
        # Where a tokenizer has no BOS, TransformerLens sets its end-of-text token as BOS.
        is_lent = tokenizer.bos_token == tokenizer.eos_token
        has_own = not is_lent or tokenizer.init_kwargs.get("bos_token") is not None
        self._bos: str = (tokenizer.bos_token or "") if has_own else ""

    def __call__(
        self, prompt: str, reply: str | None = None, *, is_scored: bool, is_trace: bool = False
    ) -> Rendered:
        """Render a prompt, and perhaps the start of the reply to it.

        Args:
            prompt: The user's words, or a conversation that is templated already.
            reply: What the assistant's turn begins with. With None, it is the prompt's unfinished
                last sentence, if there is one.
            is_scored: Whether a given answer follows, in place of whatever the model would write.
            is_trace: Whether `reply` is the model's own continuation of its generation prompt,
                such as its reasoning.
        """
        format = self._format
        if (is_templated := self._is_templated(prompt)) or not format.chat:
            has_all = (format.system or "") in prompt and format.reply_start in prompt
            if is_templated and not has_all:
                raise TomlensError(
                    "the prompt is templated already, so system and reply_start cannot be added. "
                    "Write them into it, or give the plain text."
                )
            return self._as_written(prompt, reply or "", is_templated)
        # The user's words start at `first`, after any BOS that is written into the prompt.
        first = len(self._bos) if prompt.startswith(self._bos) else 0
        may_think = format.thinking is True and not is_scored
        # The prompt from `cut` on moves into the assistant's turn, which then starts with `begun`.
        cut = None
        if reply is None and format.prefill and not (format.reply_start or may_think):
            cut = unfinished_start(prompt[first:], is_answered=is_scored)
            cut = None if cut is None else first + cut
        user = prompt[first:] if cut is None else prompt[first:cut].rstrip()
        begun = format.reply_start + (reply or "") if cut is None else prompt[cut:].lstrip()

        if is_trace or may_think or not (begun or is_scored):
            text = self._apply(user) + begun
        else:
            # A reply_start that spells out what the template writes there is not written twice.
            begun = begun.removeprefix(self._before_answer)
            text = self._finished(user, begun)
        # The system text may quote the prompt, and many templates trim it: look where it must be.
        start = text.find(user.strip(), self._user_start)
        if start < 0 or (cut is not None and not text.endswith(begun)):
            raise TomlensError("the chat template rewrites this prompt. Use chat=False.")
        shift = start - first - (len(user) - len(user.lstrip()))
        segments = [Segment(start - shift, start - shift + len(user.strip()), shift)]
        segments += [] if cut is None else [Segment(cut, len(prompt), len(text) - len(prompt))]
        literal = [(start, start + len(user.strip()))]
        if (system := (format.system or "").strip()) and (at := text.find(system, 0, start)) >= 0:
            literal.append((at, at + len(system)))
        if not is_trace and text.endswith(begun.lstrip()):
            literal.append((len(text) - len(begun.lstrip()), len(text)))
        return Rendered(text, segments, literal, True, not begun)

    @cached_property
    def writes_bos(self) -> bool:
        """Whether the chat template itself begins a conversation with BOS."""
        return bool(self._bos) and self._apply(_USER).startswith(self._bos)

    @cached_property
    def generation_prompt(self) -> str:
        """What the template writes between the user's words and the model's; "" outside a chat."""
        return self._apply(_USER).rpartition(_USER)[2] if self._format.chat else ""

    def _as_written(self, prompt: str, reply: str, is_templated: bool) -> Rendered:
        """Render a prompt that gets no template, because it has one or because none is wanted.

        Control tokens in it count as such if it is a conversation, or if it begins with one.
        """
        text, segments = prompt + reply, [Segment(0, len(prompt), 0)]
        has_controls = is_templated or self._controls.begins(prompt)
        literal = [(len(prompt) if has_controls else 0, len(text))]
        header = self._header if is_templated else ""
        if header.strip() and text.rstrip(" ").endswith(header.rstrip(" ")):
            space = header[len(header.rstrip(" ")) :]
            return Rendered(text.rstrip(" ") + space, segments, literal, True, True)
        is_at_reply = has_controls and not reply and self._controls.ends(text)
        return Rendered(text, segments, literal, is_templated, is_at_reply)

    def _is_templated(self, prompt: str) -> bool:
        """Whether a prompt begins, and ends a turn, as this template's conversations do."""
        if self._signature is None:
            return False
        openings, closing = self._signature
        begins = self._controls.begins(prompt) or prompt.lstrip().startswith(openings)
        return begins and closing in prompt

    @cached_property
    def _signature(self) -> tuple[tuple[str, ...], str] | None:
        """The marks by which a templated text is recognised, or None if there are none.

        They are the words that a conversation can begin with, and the first word that the template
        writes after the user's turn.
        """
        openings, closing = [], []
        for system in (None, _SYSTEM):
            try:
                head, found, tail = self._template(_USER, None, system).partition(_USER)
            except TomlensError:
                continue  # there may be no template, or it may refuse a system message
            openings += head.removeprefix(self._bos).partition(_SYSTEM)[0].split()[:1]
            closing += tail.split()[:1] if found else []
        return (tuple(openings), closing[0]) if closing else None

    @cached_property
    def _header(self) -> str:
        """What stands between the user's words and the assistant's in a finished conversation."""
        return self._finished(_USER, "").rpartition(_USER)[2]

    @cached_property
    def _before_answer(self) -> str:
        """What the header has beyond the generation prompt, such as an empty thinking block."""
        is_longer = self._header.startswith(self.generation_prompt)
        return self._header[len(self.generation_prompt) :] if is_longer else ""

    @cached_property
    def _user_start(self) -> int:
        """How many characters the template writes before the user's words."""
        return max(0, self._apply(_USER).find(_USER))

    @cached_property
    def _dated_template(self) -> str:
        """The chat template, with its clock `strftime_now` replaced by the format's fixed date."""
        template = self._tokenizer.get_chat_template()
        day = datetime.fromisoformat(self._format.date)
        codes = sorted(set(_DATE_CODE.findall(template)))
        filled = "".join(f" | replace({code!r}, {day.strftime(code)!r})" for code in codes)
        macro = "{% macro strftime_now(codes) %}{{ codes" + filled + " }}{% endmacro %}\n"
        return macro + template if "strftime_now" in template else template

    @cached_property
    def _no_thinking(self) -> str:
        """What thinking=False adds, in a template that writes it only in its generation prompt."""
        if self._format.thinking is not False:
            return ""
        header = self._apply(_USER, _ANSWER).rpartition(_ANSWER)[0].rpartition(_USER)[2]
        prompt = self.generation_prompt
        adds_more = prompt.startswith(header) and not open_thinking(prompt)
        return prompt[len(header) :] if adds_more else ""

    def _finished(self, user: str, begun: str) -> str:
        """Return a finished conversation, cut off after `begun` in the assistant's turn."""
        text, found, _ = self._apply(user, begun + _ANSWER).rpartition(_ANSWER)
        if not found:
            raise TomlensError("the chat template leaves out the assistant's turn. Use chat=False.")
        return self._apply(user) + begun.lstrip() if self._no_thinking else text

    def _apply(self, user: str, assistant: str | None = None) -> str:
        """As `_template`, with the format's system message."""
        return self._template(user, assistant, self._format.system)

    def _template(self, user: str, assistant: str | None, system: str | None) -> str:
        """Apply the chat template. With no assistant's turn, it ends in the generation prompt."""
        if not self._tokenizer.chat_template:
            raise TomlensError("this model's tokenizer has no chat template. Use chat=False.")
        turns = {"system": system, "user": user, "assistant": assistant}
        messages = [{"role": r, "content": text} for r, text in turns.items() if text is not None]
        variables: dict[str, Any] = {"bos_token": self._bos}
        if self._format.thinking is not None:
            variables["enable_thinking"] = self._format.thinking
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._dated_template,
                tokenize=False,
                add_generation_prompt=assistant is None,
                **variables,
            )
        except Exception as error:  # a template may raise anything, as for a system message
            raise TomlensError(f"the chat template refused this format: {error}") from error
