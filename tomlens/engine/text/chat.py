"""The text that a model reads for a prompt, with or without its chat template.

`Encoder` (`tokens.py`) calls `Renderer` before it tokenizes. The result also says where the
prompt's own characters ended up, so that named parts of the prompt can still be found, and which
ranges are the user's words, in which a special (*control*) token such as "</s>" is plain text.

One rule decides the text of a chat: it is what the model's own template writes for the finished
conversation, cut off where the answer begins. The template's *generation prompt*, the text that it
adds to invite a reply, is used only where the model is to write its whole turn. It is not always
what stands before an answer: it may open a thinking block, or lack the mark of gpt-oss's channel
for final answers.

A prompt that is a `Conversation`, a list of messages, gets the template whatever the format says.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from tomlens.engine.text.control_tokens import ControlTokens
from tomlens.engine.text.prompt_format import Format
from tomlens.engine.text.turns import Segment, find_turn
from tomlens.errors import TomlensError
from tomlens.stories.conversation import Conversation, Message, Text
from tomlens.stories.pair import Range
from tomlens.stories.replies import final_answer, open_thinking
from tomlens.stories.sentences import join, unfinished_start

# Stand-ins for the turns' words. Rendering them shows what a template writes around each turn.
_SYSTEM, _USER, _ANSWER = "TOMLENSSYSTEM", "TOMLENSPROMPT", "TOMLENSANSWER"
_TURN = "TOMLENSTURN"
_DATE_CODE = re.compile(r"%-?[aAbBcdDeFHIjmMpSTxXyYzZ]")


class Rendered(NamedTuple):
    """The text that the model reads for a prompt, and where the prompt's own words are in it.

    Attributes:
        segments: The prompt's segments, such as the user's turn and the start of the assistant's.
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
        """Return where a range of the prompt is in the text: a range for each turn it is in."""
        parts = (segment.locate(start, end) for segment in self.segments)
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
        self, prompt: Text, reply: str | None = None, *, is_scored: bool, is_trace: bool = False
    ) -> Rendered:
        """Render a prompt, and perhaps the start of the reply to it.

        Args:
            prompt: The user's words, a list of messages, or a chat that is templated already.
            reply: What the assistant's turn begins with. With None, it is the prompt's unfinished
                last sentence, if there is one.
            is_scored: Whether a given answer follows, in place of whatever the model would write.
            is_trace: Whether `reply` is the model's own continuation of its generation prompt,
                such as its reasoning.
        """
        if isinstance(prompt, Conversation):
            return self._conversation(prompt, reply or "", is_scored, is_trace)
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
            text = self._finished(self._messages(user, begun))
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

    def opening(self, prompt: Text) -> str:
        """Return the generation prompt that this prompt gets, which is "" outside a chat."""
        is_chat = self._format.chat or isinstance(prompt, Conversation)
        return self._generation_prompt if is_chat else ""

    def _conversation(
        self, prompt: Conversation, reply: str, is_scored: bool, is_trace: bool
    ) -> Rendered:
        """Render a list of messages. A last turn of the assistant is left open."""
        if not self._tokenizer.chat_template:
            raise TomlensError(
                "a list of messages needs a chat template, and this model's tokenizer has none. "
                "Use an instruct model, or give the prompt as a string."
            )
        format, full = self._format, prompt
        if format.system is not None and prompt[0]["role"] != "system":
            full = Conversation([{"role": "system", "content": format.system}, *prompt])
        elif format.system not in (None, prompt[0]["content"]):
            raise TomlensError("the format and the messages have other system messages. Keep one.")
        own = prompt[-1]["content"] if prompt.is_open else ""
        lead = "" if own.startswith(format.reply_start) else format.reply_start
        is_begun = bool(lead or own or reply)
        may_think = format.thinking is True and not is_scored
        is_invited = not prompt.is_open and (is_trace or may_think or not (is_begun or is_scored))

        def write(messages: Conversation) -> str:
            if is_invited:
                return self._template(messages, invite=True) + lead + reply
            *earlier, last = messages.adding("assistant", reply, "")
            # A reply_start that spells out what the template writes there is not written twice.
            begun = (lead and lead.removeprefix(self._before_answer)) + last["content"]
            return self._finished([*earlier, last | {"content": begun}])

        text, contents = write(full), [message["content"] for message in full]
        added = len(str(full)) - len(str(prompt))
        segments, literal = [], []
        for index, (message, (start, _)) in enumerate(zip(full, full.ranges, strict=True)):
            if not (content := contents[index]).strip():
                continue
            marked = full.with_contents([*contents[:index], _TURN, *contents[index + 1 :]])
            before, is_written, after = write(marked).partition(_TURN)
            if not is_written:
                raise TomlensError(
                    f"the chat template leaves out the turn {full.names[index]!r}. Give it another "
                    "role, or put its words into another turn."
                )
            found = find_turn(content, start - added, text, before, after)
            segments += found
            # The marks around the assistant's thinking may be control tokens, and are meant so.
            if message["role"] != "assistant" or final_answer(content) == content:
                literal += [s.locate(s.start, s.end) for s in found if s.rewritten is None]
        return Rendered(text, segments, literal, True, not is_begun)

    @cached_property
    def _generation_prompt(self) -> str:
        """What the template writes between the user's words and the model's."""
        return self._apply(_USER).rpartition(_USER)[2]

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
                written = self._template(_turns(system, _USER, None), invite=True)
                head, found, tail = written.partition(_USER)
            except TomlensError:
                continue  # there may be no template, or it may refuse a system message
            openings += head.removeprefix(self._bos).partition(_SYSTEM)[0].split()[:1]
            closing += tail.split()[:1] if found else []
        return (tuple(openings), closing[0]) if closing else None

    @cached_property
    def _header(self) -> str:
        """What stands between the user's words and the assistant's in a finished conversation."""
        return self._finished(self._messages(_USER, "")).rpartition(_USER)[2]

    @cached_property
    def _before_answer(self) -> str:
        """What the header has beyond the generation prompt, such as an empty thinking block."""
        is_longer = self._header.startswith(self._generation_prompt)
        return self._header[len(self._generation_prompt) :] if is_longer else ""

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
        prompt = self._generation_prompt
        adds_more = prompt.startswith(header) and not open_thinking(prompt)
        return prompt[len(header) :] if adds_more else ""

    def _finished(self, messages: Sequence[Message]) -> str:
        """Return a finished conversation, cut off after the words of its last turn."""
        *earlier, last = messages
        whole = [*earlier, last | {"content": last["content"] + _ANSWER}]
        text, found, _ = self._template(whole, invite=False).rpartition(_ANSWER)
        if not found:
            raise TomlensError("the chat template leaves out the assistant's turn. Use chat=False.")
        if self._no_thinking:
            return self._template(earlier, invite=True) + last["content"].lstrip()
        return text

    def _messages(self, user: str, assistant: str | None) -> list[Message]:
        """Return the messages of one exchange, after the format's system message."""
        return _turns(self._format.system, user, assistant)

    def _apply(self, user: str, assistant: str | None = None) -> str:
        """Template one exchange. With no assistant's turn, it ends in the generation prompt."""
        return self._template(self._messages(user, assistant), invite=assistant is None)

    def _template(self, messages: Sequence[Message], *, invite: bool) -> str:
        """Apply the chat template. With `invite`, the text ends in the generation prompt."""
        if not self._tokenizer.chat_template:
            raise TomlensError("this model's tokenizer has no chat template. Use chat=False.")
        variables: dict[str, Any] = {"bos_token": self._bos}
        if self._format.thinking is not None:
            variables["enable_thinking"] = self._format.thinking
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=self._dated_template,
                tokenize=False,
                add_generation_prompt=invite,
                **variables,
            )
        except Exception as error:  # a template may raise anything, as for a system message
            roles = ", ".join(message["role"] for message in messages)
            raise TomlensError(
                f"the chat template refused this format: {str(error).rstrip('.')}. The turns were: "
                f"{roles}. Change their roles or their order."
            ) from error


def _turns(system: str | None, user: str, assistant: str | None) -> list[Message]:
    """Return the messages of the turns that are not None."""
    turns = {"system": system, "user": user, "assistant": assistant}
    return [{"role": role, "content": text} for role, text in turns.items() if text is not None]
