"""Finding the characters' names in any story, and choosing other names for them.

`variations.py` uses this to rename the characters, which should not change a model's answer.
"""

import re
from collections.abc import Iterable, Sequence

from tomlens.errors import TomlensError
from tomlens.stories.baselines import find_words
from tomlens.stories.sentences import is_english

# Names that suit any pronoun.
NEUTRAL_NAMES = ("Alex", "Sam", "Robin", "Jordan", "Taylor", "Morgan", "Casey", "Jamie")
_WORD = re.compile(r"[^\W\d_]+")
# A capitalised word, or several in a row, that is the subject of a verb of seeing or thinking.
_SUBJECT = re.compile(
    r"\b((?:[A-ZÀ-ÖØ-Þ][^\W\d_]+ )+)(?:still |then |never |does not |did not |will )?"
    r"(?:think|thought|believe|expect|know|knew|see|saw|watch|notice|look|want|say|said|tell|told|"
    r"put|move|leave|left|enter|exit|go|went|walk|take|took|keep|transfer|return|come|came|stay)"
    r"(?:s|es|d|ed)?\b"
)
_NOT_NAMES = (
    "He She They It We You Who What Where When Which Why How That This There Then Now Later Next "
    "Someone Somebody Nobody Everyone Both Does Did Will Would Can After Before While Meanwhile "
    "The And But So If As Story Question Answer Finally Suddenly However Today Yesterday"
)
_PRONOUN = re.compile(
    r"\b(he|him|his|she|her|hers|himself|herself|er|sie|ih[mnr]\w*|sein\w*|il|elle|él|ella|lui|lei"
    r"|hij|zij|она?)\b|[他她彼]",
    re.IGNORECASE,
)


def find_names(texts: Sequence[str], given: Iterable[str] | None) -> set[str]:
    """Return the `given` names, or else guess the characters' names from the texts.

    A name is the subject of a verb such as "thinks" somewhere, and is never written in lower case.
    """
    if given is not None:
        names = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        if not names or not all(isinstance(name, str) and name.strip() for name in names):
            raise TomlensError("names must be a list of the characters' names.")
        return set(names)
    words = {word for text in texts for word in _WORD.findall(text)}
    excluded = _NOT_NAMES.split()
    subjects = (found.split() for text in texts for found in _SUBJECT.findall(text))
    kept = ([w for w in one if w not in excluded and w.lower() not in words] for one in subjects)
    return {" ".join(name) for name in kept if name}


def swapped_names(text: str, known: Iterable[str]) -> dict[str, str]:
    """Return a new name for each of the `known` names in a text.

    The characters exchange their names. If there is only one, or the text has a pronoun that might
    no longer fit, they take `NEUTRAL_NAMES` instead. Those are English, so in that case a story in
    another language gets no new names.
    """
    present = [name for name in known if name in text]
    names = list(dict.fromkeys(m[0] for m in find_words(present, text) if m[0] in present))
    if len(names) > 1 and not _PRONOUN.search(text):
        return dict(zip(names, names[1:] + names[:1], strict=True))
    unused = [name for name in NEUTRAL_NAMES if name not in text] if is_english(text) else []
    return dict(zip(names, unused, strict=False))
