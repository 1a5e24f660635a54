"""Rules for words and sentences in any script: where they end, and how two texts are joined.

`join` attaches an answer to its prompt. `unfinished_start` finds a prompt's unfinished last
sentence, such as "She looks in the", which the chat format moves into the assistant's turn.
"""

import re
import unicodedata

# Chinese, Japanese and Thai are written with no spaces between words.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
# A word, a punctuation mark, or one character of a script with no spaces.
WORD = re.compile(rf"[^\W{UNSPACED}]+(?:['’-][^\W{UNSPACED}]+)*|\S")
# The end of a text that takes no space after it, such as an opening bracket.
_OPEN_ENDED = re.compile(r"(\s|[(\[{“‘$£€¥]|\w[-/]|(^|\s)[\"'])\Z")
# The quotation marks, brackets and Markdown marks that may follow a sentence's last word.
_CLOSING = "\"'”’“»«)\\]}」』）*`"
_FINISHED = re.compile(rf"[.!?…。！？؟।\n>{_CLOSING}] *\Z")
_OPENING_QUOTE = re.compile(r"(^|[\s:：，])[\"'“‘«] *\Z")
# The full stop of "Dr.", "Mrs." or "e.g." ends no sentence.
NOT_A_TITLE = r"(?<!\b[DM][rs])(?<!\bMrs)(?<!\bSt)(?<!\bProf)(?<!\b[a-z]\.[a-z])"
_SENTENCE_END = re.compile(
    rf"{NOT_A_TITLE}[.!?…؟।](?:\s+|[{_CLOSING}]+\s+(?![a-z]))(?=\S)"
    rf"|[。！？][”’」』）]*+\s*(?=\S)|\n\s*(?=\S)"
)
# A sentence ends at a line break, or at a stop (with any closing marks) that a space follows. The
# stop of a title, such as "Dr." or "Mrs.", does not count.
SENTENCE = re.compile(
    r"\S.*?(?:(?<!\b[DM][rs])(?<!\bMrs)[.!?][\"'”’)\]]*(?=\s)|[。！？]|$)", re.MULTILINE
)
_LIST_ITEM = re.compile(r" *(?:[-*•]|\(?\w{1,2}[.)]) +\S")
# A full stop that may not end a sentence: after an initial in a name, or a German ordinal.
_SHORT_FORM = re.compile(r"(\b[A-Z][a-z]+ [A-Z]|\b(?:[AaIi]m|vom|zum|de[mnr]) \d\d?)\.\Z")
# An end that needs more words: an article, a preposition or a colon.
_DANGLING = re.compile(
    r"(\b(the|an?|in|into|inside|on|under|at|to|of|that|his|her|their)|[:：]) *\Z"
)
# The start of an instruction or a question, or of a line of choices such as "Options: a or b".
_REQUEST = re.compile(
    r"(please|tell|answer|say|reply|respond|give|name|translate|choose|pick|select|explain|write"
    r"|describe|list|complete|where|what|which|who|why|how) |\w+: [^,\n]+(,| or) ",
    re.IGNORECASE,
)
# Words that are common in English, and not in related languages.
_ENGLISH_WORDS = (
    "the and that this these with from does did not she his him they their them what where which "
    "who when then there it its you are were have had would into but by out about "
    "thinks believes sees knows puts moves leaves looks says likes wants goes"
)
_ENGLISH = frozenset(_ENGLISH_WORDS.split())


def join(text: str, answer: str) -> str:
    """Join a text and its continuation, with a space unless ordinary writing would have none."""
    last = text[-1:]
    is_wide = any(unicodedata.east_asian_width(c) in "WF" for c in last)
    is_unspaced = is_wide and not "가" <= last <= "힣"  # Korean has spaces
    closes = re.match(r"[.,;:!?]+$|['’](s|d|m|t|ll|re|ve)\b", answer)
    is_attached = not text or _OPEN_ENDED.search(text[-2:]) or closes or is_unspaced
    return text + ("" if is_attached else " ") + answer


def last_start(text: str) -> int:
    """Return the index at which the last sentence begins. A line break also ends a sentence."""
    ends = list(_SENTENCE_END.finditer(text))
    sure = [end for end in ends if not _SHORT_FORM.search(text, 0, end.start() + 1)]
    return max((end.end() for end in sure or ends), default=0)


def unfinished_start(text: str, *, is_answered: bool = True) -> int | None:
    """Return the index at which the last sentence begins, or None if that sentence is complete.

    A request, or an item of a list, counts as complete even with no full stop. So does a sentence
    alone on its line, unless `is_answered` says that an answer is to continue the text.
    """
    if not text.strip() or (_FINISHED.search(text) and not _OPENING_QUOTE.search(text)):
        return None
    start, line = last_start(text), text.rpartition("\n")[2]
    is_listed = "\n" in text and _LIST_ITEM.match(line)
    if _DANGLING.search(text):
        if is_listed:
            return len(text) - len(line)
        return start if start or is_answered else None
    is_alone = start <= len(text) - len(line.lstrip())
    is_whole = is_listed or _REQUEST.match(text, start) or (is_alone and not is_answered)
    return None if is_whole else start


def is_english(text: str) -> bool:
    """Guess whether a text is English: at least one word in twelve is a very common English one."""
    words = [word for word in WORD.findall(text.lower()) if word[0].isalpha()]
    common = [word for word in words if word in _ENGLISH]
    return 12 * len(common) >= max(len(words), 1) and ("the" in common or len(set(common)) > 1)
