"""Words and sentences in any script: where they end, and how an answer joins its prompt."""

import re
import unicodedata

# Chinese, Japanese and Thai are written with no spaces between words.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
# A word, a punctuation mark, or one character of a script with no spaces.
WORD = re.compile(rf"[^\W{UNSPACED}]+(?:['’-][^\W{UNSPACED}]+)*|\S")
_OPEN_ENDED = re.compile(r"(\s|[(\[{“‘$£€¥]|\w[-/]|(^|\s)[\"'])\Z")
_CLOSING = "\"'”’“»«)\\]}」』）*`"
_FINISHED = re.compile(rf"[.!?…。！？؟।\n>{_CLOSING}] *\Z")
_OPENING_QUOTE = re.compile(r"(^|[\s:：，])[\"'“‘«] *\Z")
_NOT_A_TITLE = r"(?<!\b[DM][rs])(?<!\bMrs)(?<!\bSt)(?<!\bProf)(?<!\b[a-z]\.[a-z])"
_SENTENCE_END = re.compile(
    rf"{_NOT_A_TITLE}[.!?…؟।](?:\s+|[{_CLOSING}]+\s+(?![a-z]))(?=\S)"
    rf"|[。！？][”’」』）]*+\s*(?=\S)|\n\s*(?=\S)"
)
_LIST_ITEM = re.compile(r" *(?:[-*•]|\(?\w{1,2}[.)]) +\S")
# Common words of English that are not common words of its neighbours.
_ENGLISH_WORDS = (
    "the and that this these with from does did not she his him they their them what where which "
    "who when then there it its you are were have had would into but for at by out about "
    "thinks believes sees knows puts moves leaves looks says likes wants goes"
)
_ENGLISH = frozenset(_ENGLISH_WORDS.split())


def join(text: str, answer: str) -> str:
    """Put a space between them, unless writing would have none there."""
    last = text[-1:]
    is_wide = any(unicodedata.east_asian_width(c) in "WF" for c in last)
    is_unspaced = is_wide and not "가" <= last <= "힣"  # Korean has spaces
    closes = re.match(r"[.,;:!?]+$|['’](s|d|m|t|ll|re|ve)\b", answer)
    is_attached = not text or _OPEN_ENDED.search(text[-2:]) or closes or is_unspaced
    return text + ("" if is_attached else " ") + answer


def last_start(text: str) -> int:
    """Where the last sentence begins. A line break also ends a sentence."""
    return max((end.end() for end in _SENTENCE_END.finditer(text)), default=0)


def unfinished_start(text: str) -> int | None:
    """Where the last sentence begins, if the text breaks off inside it. A list's item is whole."""
    is_finished = _FINISHED.search(text) and not _OPENING_QUOTE.search(text)
    is_listed = "\n" in text and _LIST_ITEM.match(text.rpartition("\n")[2])
    return None if is_finished or is_listed or not text.strip() else last_start(text)


def is_english(text: str) -> bool:
    """Whether at least one word in twelve is among the commonest of English."""
    words = [word for word in WORD.findall(text.lower()) if word[0].isalpha()]
    return 12 * sum(word in _ENGLISH for word in words) >= max(len(words), 1)
