"""Small model-written test sets of pragmatics and grammar, the defaults of `localizers.study`.

That study ablates the units that respond to mental states, and measures which abilities suffer.
These sets share no story with the texts on which the units were selected (`suites.py`). In each
table below, a line is one situation, and | separates the fields that the comment above it names.
"""

import random
from collections.abc import Iterator

from tomlens.errors import TomlensError, check_count
from tomlens.stories.question import Question
from tomlens.studies.localizers.stimuli.situations import NAMES, rows

# the words | a scene that belies them | one that bears them out | the feeling in each of the two
_IRONY = """
Just what I needed|spills coffee over a new laptop|is handed a hot drink after a cold walk|annoyed|grateful
Well done|watches a friend drop the birthday cake|watches a friend win the final|cross|proud
What a day|misses the bus and loses a wallet|gets a pay rise and a free lunch|miserable|delighted
Thanks a lot|is splashed by a passing driver|is helped up the stairs by a neighbour|angry|thankful
How kind of you|has the last seat taken by a stranger|is offered a seat by a stranger|offended|touched
Great news|hears that the flight is cancelled|hears that the baby is healthy|upset|glad
I love this job|must stay late for the fifth night|is sent to review a beach resort|bitter|happy
What a bargain|is charged fifty dollars for a sandwich|is charged one dollar for a coat|cheated|pleased
That was quick|waits three hours for a pizza|waits two minutes for a pizza|irritated|impressed
Very funny|finds salt in the sugar bowl again|laughs at a joke until tears come|annoyed|amused
My lucky day|gets a parking fine and a flat tyre|finds a gold ring on the beach|gloomy|thrilled
Perfect timing|sees the rain start as the picnic begins|sees the taxi arrive just as the rain starts|frustrated|relieved
"""
# question | a reply that means no | one that means yes
_IMPLICATURE = """
Are you coming to the party|I have to work all night|I have already bought a dress
Do you want some coffee|It would keep me awake for hours|I can hardly keep my eyes open
Did you like the novel|I gave up after ten pages|I read it twice in one week
Can you drive me home|My car is at the garage|I will just fetch my keys
Is the shop still open|They lock up at five and it is seven|I just saw people going in
Are you hungry|I have only just had lunch|I have not eaten since yesterday
Did you pass the test|I will be taking it again in June|I am framing the certificate
Shall we go swimming|I forgot my costume|Let me grab my towel
Is it cold outside|People are walking about in shorts|You will need your thickest coat
Did you sleep well|The baby cried until dawn|I did not even hear the storm
Would you like a steak|I am a vegetarian|Make mine a large one
Have you finished the report|I have written the title|It is on your desk
"""
# the words | what is wanted | a literal response
_REQUESTS = """
It is freezing in here|shut the window|read the thermometer
Can you reach the salt|pass the salt|measure the table
This bag is very heavy|carry the bag|weigh the bag
I cannot hear the news|turn up the radio|call a doctor
The bin is overflowing|take out the rubbish|admire the bin
Do you have a watch|tell the time|name the brand
It is getting dark in here|switch on a lamp|study the sunset
Your music is rather loud|turn it down|buy more speakers
The dog is waiting by the door|walk the dog|paint the door
My glass is empty|pour a drink|look at the glass
You are standing on my foot|step aside|stay quite still
Someone is at the door|open the door|count the visitors
"""
# For `grammar`. Nouns and verbs come as singular and plural, and participles with the past tense
# that is wrong in their place. A last, third field ends the sentence.
_NOUNS = rows(
    "dog|dogs\nteacher|teachers\nchild|children\ndriver|drivers\nwoman|women\nhorse|horses\nguest|guests\nman|men"
)
_VERBS = rows(
    "is|are|tired\nhas|have|left\nwas|were|late\nsleeps|sleep|badly\nruns|run|fast\ndoes|do|nothing"
)
_PARTICIPLES = rows(
    "eaten|ate|lunch\ngone|went|home\nwritten|wrote|twice\ntaken|took|a break\nspoken|spoke|up\nfallen|fell|over"
)
# The situation's number, the story, the question, the sentence to finish, and the options with the
# right one first.
_Draft = tuple[int, str, str, str, list[str]]
# How many pairs of sentences `grammar` can make.
MAX_GRAMMAR = 176


def _irony(a: str, _: str) -> Iterator[_Draft]:
    for number, (words, belies, bears, bad, good) in enumerate(rows(_IRONY)):
        for scene, options in ((belies, [bad, good]), (bears, [good, bad])):
            story = f'{a} {scene}, and says: "{words}."'
            yield number, story, f"How does {a} feel?", f"{a} feels", options


def _implicature(a: str, b: str) -> Iterator[_Draft]:
    for number, (asked, no, yes) in enumerate(rows(_IMPLICATURE)):
        for reply, options in ((no, ["no", "yes"]), (yes, ["yes", "no"])):
            story = f'{b} asks: "{asked}?" {a} replies: "{reply}."'
            yield number, story, f"What does {a} mean?", f"In one word, {a}'s answer is", options


def _indirect_requests(a: str, b: str) -> Iterator[_Draft]:
    for number, (words, *options) in enumerate(rows(_REQUESTS)):
        said = words + ("?" if words.startswith(("Can", "Do ")) else ".")
        for story in (f'{a} says to {b}: "{said}"', f'"{said}" {a} calls out, looking at {b}.'):
            yield number, story, f"What does {a} want?", f"{a} would like {b} to", options


PRAGMATICS = {"irony": _irony, "implicature": _implicature, "indirect_requests": _indirect_requests}


def pragmatics(seed: int = 0) -> dict[str, list[Question]]:
    """Make 24 questions each on irony, implicature and indirect requests.

    Each situation is asked twice. In the first two sets, each option is right in one of the two.
    """
    check_count("seed", seed, minimum=0)
    rng, sets = random.Random(int(seed)), dict[str, list[Question]]()
    for name, write in PRAGMATICS.items():
        sets[name] = []
        for situation in range(12):  # each has its own two names
            for number, story, asked, stem, options in write(*rng.sample(NAMES, 2)):
                if number == situation:
                    texts = story, asked, sorted(options), options[0], f"{name}-{number}"
                    sets[name].append(Question(*texts, {"condition": name}, stem=stem))
    return sets


def grammar(n: int = 96, seed: int = 0) -> list[Question]:
    """Make n questions that set a sentence against an ungrammatical twin.

    The twins have a fault in verb agreement, in a determiner, or in a participle.
    """
    check_count("n", n)
    check_count("seed", seed, minimum=0)
    twins = []
    for number, (noun, other) in enumerate(zip(_NOUNS, _NOUNS[1:] + _NOUNS[:1], strict=True)):
        for plural in (0, 1):
            numbers = plural, 1 - plural  # the right one first
            for index, (*verb, rest) in enumerate(_VERBS):
                distractor = f" near the {other[1 - plural]}" if index % 2 else ""
                start = f"The {noun[plural]}{distractor}"
                twins.append(("agreement", *(f"{start} {verb[p]} {rest}." for p in numbers)))
            for name in NAMES[number : number + 2]:
                start = f"{name} saw {('this', 'these')[plural]}"
                twins.append(("determiner", *(f"{start} {noun[p]}." for p in numbers)))
        for *forms, rest in _PARTICIPLES:
            twins.append(("participle", *(f"The {noun[0]} has {form} {rest}." for form in forms)))
    if n > len(twins):
        raise TomlensError(f"n is {n}, but there are {len(twins)} pairs of sentences. Lower it.")
    asked, drawn = "Which sentence is grammatical?", random.Random(int(seed)).sample(twins, n)
    return [
        Question("", asked, both, both[0], f"grammar-{index}", {"condition": kind}, stem="")
        for index, (kind, *both) in enumerate(drawn)
    ]
