"""Reading a generated reply: where its thinking block ends, and which option it chooses.

A thinking block is the reasoning that some chat models write before they answer, between marks such
as `<think>` and `</think>`. `evaluate` calls `parse_reply` when it lets a model answer a
multiple-choice question in its own words.
"""

import re
from collections.abc import Sequence
from string import ascii_lowercase
from unicodedata import normalize

from tomlens.stories.baselines import find_words

# In place of an option's index, this stands for a reply that chooses no one option.
INVALID = -1
_FINAL_CHANNEL = "<|channel|>final<|message|>"
_TAGS = ("think", "thinking", "thought", "reasoning", "seed:think")
# For each style of thinking block: its opening mark, its closing mark, and the text that closes it.
_THINKING = (
    *((f"<{tag}>", f"</{tag}>", f"\n</{tag}>") for tag in _TAGS),
    ("◁think▷", "◁/think▷", "◁/think▷"),
    ("[THINK]", "[/THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>", "<channel|>"),
    ("<|channel|>analysis", _FINAL_CHANNEL, f"<|end|><|start|>assistant{_FINAL_CHANNEL}"),
)
_MARKUP = re.compile(r"[*`$]|(?<!\w)_+|_+(?!\w)|\\(?:boxed|text\w*)|</?\w+>|<\|\w+\|>")
# An option's letter, as in "b", "(b)" or "b. bag", but not the article of "a box".
_LETTER = r"[\s(\[{\"'“（]*([a-z])(?:[)\]}）]|[.:,!\"'”。：、](?!\w)| *(?:\n|$)| +[-–—(])"
# Words that announce a choice. `_NAMED` finds the letter after them, as in "the answer is b".
_CHOOSING = r"\b(?:answer|option|choice|choose|pick|say)(?: is| would be)?\b|答案是|^\w+:"
_NAMED = re.compile(rf"(?:{_CHOOSING})(?::| -)?{_LETTER}")
# A negation and the rest of its clause, as in "not in the box".
_DENIED = re.compile(r"(?:\bnot|n['’]t)\b(?:(?!\bbut\b)[^,.;\n])*")


def open_thinking(text: str) -> str:
    """Return the mark that opened a thinking block if the text ends inside one, or else ""."""
    return next((mark for mark, end, _ in _THINKING if text.rfind(mark) > text.rfind(end)), "")


def close_thinking(text: str) -> str:
    """Return the text that closes a thinking block that the text has left open, or else ""."""
    return next((ending for mark, _, ending in _THINKING if mark == open_thinking(text)), "")


def final_answer(reply: str) -> str:
    """Return the part of a reply after its thinking. It is empty if the thinking never ends."""
    reply += close_thinking(reply)
    for _, closing, _ in _THINKING:
        reply = reply.rpartition(closing)[2]
    return reply


def _without_markup(text: str) -> str:
    return _MARKUP.sub("", normalize("NFKC", text)).lower()


def parse_reply(reply: str, options: Sequence[str]) -> int:
    """Return the index of the option that a reply's final answer chooses, or `INVALID`.

    That is the option whose letter the answer begins with, or else the only one that it names.
    """
    text = _without_markup(final_answer(reply))
    text = re.split(r"(?<=\S)\s*\n(?:story|question):", text)[0]  # a base model invents more
    text = ["", *filter(str.strip, re.split(r"answer ?:|答案:", text))][-1].strip()
    letters = ascii_lowercase[: len(options)]
    words = [_without_markup(option).strip().removesuffix(".") for option in options]
    if (whole := text.removesuffix(".")) and words.count(whole) == 1:
        return words.index(whole)
    opening = re.match(_LETTER, text) or re.match(r"([a-z]) is (?:the )?(?:correct|right)", text)
    if opening and opening[1] in letters and not re.match(r"\W*\w\W+or\W+\w\b", text):
        return letters.index(opening[1])

    # What a reply denies is not its choice, unless the denial is an option's own wording.
    if not any(_DENIED.search(word) for word in words):
        text = _DENIED.sub("", text)
    labels = {*_NAMED.findall(text), *re.findall(r"(?<!\w)([a-z])\)", text)} & set(letters)
    said = [word for word in words if word]
    # Where one option holds another, as "red box" does "box", only the longer is found.
    named = {words.index(match[0]) for match in find_words(said, text) if match[0] in said}
    named |= set(map(letters.index, labels))
    return named.pop() if len(named) == 1 else INVALID
