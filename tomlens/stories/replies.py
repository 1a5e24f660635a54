"""Reading a generated reply: where its thinking ends, and which option it chooses."""

import re
from collections.abc import Sequence
from string import ascii_lowercase

from tomlens.stories.baselines import find_words

INVALID = -1
# How model families open their thinking and close it, and what ends thinking that was cut off.
_FINAL_CHANNEL = "<|channel|>final<|message|>"
_THINKING = (
    ("<think>", "</think>", "\n</think>"),
    ("<thinking>", "</thinking>", "\n</thinking>"),
    ("[THINK]", "[/THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>", "<channel|>"),
    ("<|channel|>analysis", _FINAL_CHANNEL, f"<|end|><|start|>assistant{_FINAL_CHANNEL}"),
)
_MARKUP = re.compile(r"[*`$]|(?<!\w)_+|_+(?!\w)|\\(?:boxed|text\w*)|</?\w+>|<\|\w+\|>")
# A letter that stands alone, as in "b", "(b)" or "b. bag", and unlike the one in "a box".
_LETTER = r"[\s(\[{\"'“（]*([a-z])(?:[)\]}）]|[.:,!\"'”。：、](?!\w)| *(?:\n|$)| +[-–—(])"
_NAMED = re.compile(
    rf"(?:\b(?:answer|option|choice|choose|pick)(?: is| would be)?\b|答案是):?{_LETTER}"
)


def open_thinking(text: str) -> str:
    """The mark that opened a thinking block, if the text breaks off inside one."""
    return next((mark for mark, end, _ in _THINKING if text.rfind(mark) > text.rfind(end)), "")


def close_thinking(text: str) -> str:
    """What must follow a reply that breaks off in its thinking, before a final answer can."""
    return next((ending for mark, _, ending in _THINKING if mark == open_thinking(text)), "")


def final_answer(reply: str) -> str:
    """The reply after its thinking. It is empty if the thinking never ends."""
    reply += close_thinking(reply)
    for _, closing, _ in _THINKING:
        reply = reply.rpartition(closing)[2]
    return reply


def parse_reply(reply: str, options: Sequence[str]) -> int:
    """The number of the option that a reply's final answer chooses, or INVALID.

    That is the letter that it opens with, or else the only option that it names.
    """
    text = _MARKUP.sub("", final_answer(reply)).lower()
    text = re.split(r"answer ?:|答案[:：]", text)[-1].strip()
    letters = ascii_lowercase[: len(options)]
    words = [_MARKUP.sub("", option).strip().lower().removesuffix(".") for option in options]
    if (whole := text.removesuffix(".")) and words.count(whole) == 1:
        return words.index(whole)
    if (opening := re.match(_LETTER, text)) and opening[1] in letters:
        return letters.index(opening[1])

    labels = {*_NAMED.findall(text), *re.findall(r"(?<!\w)([a-z])\)", text)} & set(letters)
    said = [word for word in words if word]
    # Where one option holds another, as "red box" does "box", only the longer is found.
    named = {words.index(match[0]) for match in find_words(said, text) if match[0] in said}
    named |= set(map(letters.index, labels))
    return named.pop() if len(named) == 1 else INVALID
