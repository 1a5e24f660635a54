"""`Format`: the user's choices of how a story becomes the text that a model reads.

This is the public `tomlens.Format`. It only holds and checks the choices: `chat.py` and `tokens.py`
apply them. BOS is the beginning-of-sequence token.
"""

import datetime
from dataclasses import dataclass

from tomlens.errors import TomlensError, check_choice

DEFAULT_DATE = "2025-01-01"


@dataclass(frozen=True, kw_only=True)
class Format:
    """How a story becomes the text that a model reads: BOS and the chat template.

    Every method takes one as `format=`. In a chat, prompt and answer have the tokens that the
    model's template gives the finished conversation.

    Args:
        bos: Whether to put BOS first. By default as `model.to_tokens` does or, in a chat, as the
            template does. A BOS that the text or the template has is kept, and never doubled.
        chat: Send the prompt as the user's turn of the tokenizer's chat template.
        system: The system message; by default the template's own.
        reply_start: Text that the assistant's turn begins with, before the answer.
        prefill: If the prompt breaks off in mid-sentence, that sentence begins the assistant's
            turn. With False, or with a `reply_start`, the whole prompt is the user's turn.
        thinking: The template's `enable_thinking`; by default the template's own.
        date: The day that a template prints as today, such as "2025-01-31".

    Examples:
        >>> chat = tomlens.Format(chat=True, system="Answer in one word.")  # for an instruct model
        >>> result = tomlens.evaluate(model, pairs, format=tomlens.Format(bos=True))
        >>> result.record["format"]["bos"]
        True
    """

    bos: bool | None = None
    chat: bool = False
    system: str | None = None
    reply_start: str = ""
    prefill: bool = True
    thinking: bool | None = None
    date: str = DEFAULT_DATE

    def __post_init__(self) -> None:
        check_choice("bos", self.bos, (True, False, None))
        check_choice("chat", self.chat, (True, False))
        check_choice("prefill", self.prefill, (True, False))
        check_choice("thinking", self.thinking, (True, False, None))
        if not isinstance(self.system, str | None) or not isinstance(self.reply_start, str):
            raise TomlensError("system and reply_start must be text.")
        try:
            datetime.date.fromisoformat(self.date)
        except (TypeError, ValueError):
            raise TomlensError(f"date is {self.date!r}. Write it as in {DEFAULT_DATE!r}.") from None
        chat_only = self.system is not None or self.reply_start or self.thinking is not None
        if (chat_only or self.date != DEFAULT_DATE) and not self.chat:
            raise TomlensError("system, reply_start, thinking and date need chat=True (--chat).")


def resolve_format(format: Format | None) -> Format:
    """Check the argument `format`, and return it or, for None, the default."""
    if not isinstance(format, Format | None):
        raise TomlensError(f"format must be a tomlens.Format, not {format!r}.")
    return format or Format()
