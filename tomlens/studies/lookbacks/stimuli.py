"""The stories of the lookback experiments, and the causal model of how they are answered.

The template is model-written, after the CausalToM stories of Prakash et al. (2025). Two characters
each fill a container, and what it then holds is its *state*. The question is what one of them
believes a container holds. A *span* is a named part of the prompt that experiments can overwrite.

The causal model is the paper's hypothesis. Each state token holds an *address*, which says whose it
is and in which container. The question's character and container are matched with the addresses.
That gives a *pointer* to one state, whose word, the *payload*, is the answer.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tomlens.stories.case import CausalModel
from tomlens.stories.generate.wordings import NAMES
from tomlens.stories.pair import Range

UNKNOWN = "unknown"
WORDS = {
    "character": NAMES,
    "container": ("jar", "cup", "bottle", "bucket", "pot", "bowl", "tank", "glass"),
    "state": ("milk", "tea", "water", "juice", "coffee", "wine", "beer", "oil"),
}
INSTRUCTION = (
    "People know what is in a container only if they filled it or watched it being filled. "
    "Reply with one word: its contents, or unknown if the person cannot know.\n\n"
)
# {[name} opens a span and {]name} closes it. An entity's span has the token after it too.
_STORY = (
    "{[story}Story: {[char_1}{c1}{]char_1} and {[char_2}{c2}{]char_2} work in a cafe. "
    "{[act_1}{[char_1}{c1} takes{]char_1} a {[obj_1}{o1} and{]obj_1} fills it with "
    "{[state_1}{s1}.{]state_1}{]act_1} Then "
    "{[act_2}{[char_2}{c2} takes{]char_2} a {[obj_2}{o2} and{]obj_2} fills it with "
    "{[state_2}{s2}.{]state_2}{]act_2}"
)
_VISIBILITY = (
    " {[vis_1}{c2} {sees_1} sees what {c1} is doing.{]vis_1}"
    " {[vis_2}{c1} {sees_2} sees what {c2} is doing.{]vis_2}"
)
_QUESTION = (
    "\n{[tail}Question: What does {[q_char}{who} believe{]q_char} the "
    "{[q_obj}{what} contains{]q_obj}?\nAnswer: It contains{]tail}{]story}"
)
Row = tuple[str, str, str]  # character, container, state


class Tale(NamedTuple):
    """One story with its question, before it is put into words.

    Attributes:
        rows: The character, the container and the state of each of the two actions.
        who: The character whose belief is asked about.
        what: The container that is asked about.
        sees: Who watches whom, as (observer, observed), where the characters are 1 and 2. With
            None, the story has no sentences on who sees what.
    """

    rows: Sequence[Row]
    who: str
    what: str
    sees: Sequence[tuple[int, int]] | None = None

    @property
    def inputs(self) -> dict[str, Any]:
        """The story as the inputs of `causal_model`."""
        rows, sees = list(map(list, self.rows)), list(map(list, self.sees or ()))
        return {"rows": rows, "who": self.who, "what": self.what, "sees": sees}

    def tell(self, instruction: str) -> tuple[str, dict[str, list[Range]]]:
        """The prompt, and the character ranges of each span.

        The ranges are noted while the text is written, since a search could not tell a word's
        occurrences apart.
        """
        words = {"who": self.who, "what": self.what}
        for n, row in enumerate(self.rows, 1):
            words |= zip((f"c{n}", f"o{n}", f"s{n}"), row, strict=True)
        for n, link in enumerate([(2, 1), (1, 2)], start=1):
            words[f"sees_{n}"] = "always" if link in (self.sees or ()) else "never"
        text, opened = f"{instruction}\n\n" if instruction[-1:].strip() else instruction, {}
        spans: dict[str, list[Range]] = {}
        template = _STORY + ("" if self.sees is None else _VISIBILITY) + _QUESTION
        for literal, field in re.findall(r"([^{]*)\{(.*?)\}", template):
            text += literal
            if field.startswith("["):
                opened[field[1:]] = len(text)
            elif field.startswith("]"):
                spans.setdefault(field[1:], []).append((opened[field[1:]], len(text)))
            else:
                text += words[field]
        return text, spans


def _pointer(
    address: dict[str, Any], state_oi: dict[str, int], q_char: int, q_obj: int, watched: list[int]
) -> int | None:
    """The ordering ID of the state in the container, if the character filled it or watched."""
    hits = (at for at, (c, o) in address.items() if o == q_obj and (c == q_char or c in watched))
    return state_oi.get(next(hits, ""))


# An ordering ID (OI) is 1 for a story's first character, container or state, and 2 for the other.
# A state token is known by its container, which stays the same when a counterfactual renews states.
causal_model = CausalModel(
    char_oi=lambda rows: {row[0]: n for n, row in enumerate(rows, 1)},
    obj_oi=lambda rows: {row[1]: n for n, row in enumerate(rows, 1)},
    state_oi=lambda rows: {row[1]: n for n, row in enumerate(rows, 1)},
    address=lambda rows, char_oi, obj_oi: {o: (char_oi.get(c), obj_oi.get(o)) for c, o, _ in rows},
    q_char=lambda who, char_oi: char_oi.get(who),
    q_obj=lambda what, obj_oi: obj_oi.get(what),
    watched=lambda sees, q_char: [observed for observer, observed in sees if observer == q_char],
    pointer=_pointer,
    payload=lambda rows, state_oi, pointer: next(
        (s for _, o, s in rows if pointer is not None and state_oi.get(o) == pointer), UNKNOWN
    ),
)
