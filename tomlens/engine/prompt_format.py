"""How a story becomes the text that a model reads."""

from dataclasses import dataclass
from typing import Any

from tomlens.errors import TomlensError, check_choice

_MARKER = "TOMLENSPROMPT"


@dataclass(frozen=True, kw_only=True)
class Format:
    """BOS and the chat template, for the `format=` of every method.

    Args:
        bos: Whether to put BOS first; by default as `model.to_tokens` does. A BOS that the text
            or the chat template already has is kept, and never doubled.
        chat: Send the prompt as the user's turn of the tokenizer's chat template.
        system: The system message; by default the template's own.
        reply_start: Text that the assistant's turn begins with, before the answer.
        thinking: The template's `enable_thinking`; by default the template's own.
    """

    bos: bool | None = None
    chat: bool = False
    system: str | None = None
    reply_start: str = ""
    thinking: bool | None = None

    def __post_init__(self) -> None:
        check_choice("bos", self.bos, (True, False, None))
        check_choice("chat", self.chat, (True, False))
        check_choice("thinking", self.thinking, (True, False, None))
        if not isinstance(self.system, str | None) or not isinstance(self.reply_start, str):
            raise TomlensError("system and reply_start must be text.")
        chat_only = self.system is not None or self.reply_start or self.thinking is not None
        if chat_only and not self.chat:
            raise TomlensError("system, reply_start and thinking need chat=True.")


def resolve_format(format: Format | None) -> Format:
    if not isinstance(format, Format | None):
        raise TomlensError(f"format must be a tomlens.Format, not {format!r}.")
    return format or Format()


def render(format: Format, tokenizer: Any, prompt: str) -> tuple[str, int]:
    """The whole text, and how far the prompt's characters have moved in it."""
    if not format.chat:
        return prompt, 0
    if not tokenizer.chat_template:
        raise TomlensError("this model's tokenizer has no chat template. Use chat=False.")

    def apply(content: str) -> str:
        system = [] if format.system is None else [{"role": "system", "content": format.system}]
        options = {} if format.thinking is None else {"enable_thinking": format.thinking}
        messages = [*system, {"role": "user", "content": content}]
        try:
            return tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **options
            )
        except Exception as error:  # a template may raise anything, as for a system message
            raise TomlensError(f"the chat template refused this format: {error}") from error

    # The system text may quote the prompt, and many templates trim it: look where it must be.
    text = apply(prompt)
    start = text.find(prompt.strip(), apply(_MARKER).find(_MARKER))
    if start < 0:
        raise TomlensError("the chat template rewrites this prompt. Use chat=False.")
    return text + format.reply_start, start - (len(prompt) - len(prompt.lstrip()))
