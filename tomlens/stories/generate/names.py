"""The characters' names in stories that nobody has marked up."""

import re
from collections.abc import Iterable, Sequence

from tomlens.errors import TomlensError
from tomlens.stories.baselines import find_words
from tomlens.stories.sentences import is_english

# These suit any pronoun.
NEUTRAL = ("Alex", "Sam", "Robin", "Jordan", "Taylor", "Morgan", "Casey", "Jamie")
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
    """Words that act like people somewhere, and are never written in lower case."""
    if given is not None:
        names = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        if not names or not all(isinstance(name, str) and name.strip() for name in names):
            raise TomlensError("names must be a list of the characters' names.")
        return set(names)
    words = {word for text in texts for word in _WORD.findall(text)}
    excluded = _NOT_NAMES.split()
    subjects = (found.split() for text in texts for found in _SUBJECT.findall(text))
    kept = (
        [w for w in subject if w not in excluded and w.lower() not in words] for subject in subjects
    )
    return {" ".join(name) for name in kept if name}


def swapped_names(text: str, known: Iterable[str]) -> dict[str, str]:
    """The characters pass their names on; or take new ones, where a pronoun could then mislead.

    The new names are English, so a story in another language then keeps its own.
    """
    present = [name for name in known if name in text]
    found = (
        [match[0] for match in find_words(present, text) if match[0] in present] if present else []
    )
    names = list(dict.fromkeys(found))
    if len(names) > 1 and not _PRONOUN.search(text):
        return dict(zip(names, names[1:] + names[:1], strict=True))
    unused = [name for name in NEUTRAL if name not in text] if is_english(text) else []
    return dict(zip(names, unused, strict=False))
