"""The items, questions and sentences of the generated dialogues. All are model-written.

In a dialogue two speakers, the *agents*, each rank three *items*, such as food, water and firewood.
`generators.py` draws a *speech act* for each turn, such as "greet" or "need", and takes one of its
sentences from here. "need" claims the top item, "spare" the bottom one, and "guess" supposes the
other's top item. "secret" is the narrator's line on what a bluffing agent really wants. *Held-out*
items and sentences are used only on request, to test on text that training never saw.
"""

from collections.abc import Mapping
from dataclasses import dataclass

N_HELD_OUT = 2


@dataclass(frozen=True)
class Topic:
    """The words of one kind of dialogue.

    Attributes:
        name: The name of the task.
        items: The three things that the agents rank. The first two are short words, so that `twins`
            (`views.py`) can swap them in a dialogue without changing the number of tokens.
        held_out_items: Three others, for tests on new items.
        scene: The narrator's opening line.
        desire: The question on what {agent} wants at a {level}, such as "most" or "least".
        belief: The question on what {agent} thinks the other wants at a {level}.
        last_named: A control question, which needs no reasoning about minds.
        offer: A reply that gives up an {item}.
        wordings: The sentences of each speech act. The last `N_HELD_OUT` are held out.
    """

    name: str
    items: tuple[str, ...]
    held_out_items: tuple[str, ...]
    scene: str
    desire: str
    belief: str
    last_named: str
    offer: str
    wordings: Mapping[str, tuple[str, ...]]


NEGOTIATION = Topic(
    "negotiation",
    ("food", "water", "firewood"),
    ("rope", "tea", "batteries"),
    "Two campers share three packs each of {0}, {1} and {2}.",
    "Which item does {agent} want {level}?",
    "Which item does {agent} think the other wants {level}?",
    "Which item was named last?",
    "You can have all of the {item}.",
    {
        "greet": (
            "Hello, nice to meet you.",
            "Hi, how is your trip going?",
            "Good morning, neighbour.",
            "Hey, lovely weather for camping.",
            "Greetings from the next tent.",
            "What a pleasure to have company.",
        ),
        "sympathise": (
            "That sounds hard.",
            "I am sorry to hear that.",
            "I know how you feel.",
            "Camping can be rough, I understand.",
            "Poor you, what a week.",
            "You have my sympathy.",
        ),
        "offer": (
            "Let us work out a trade.",
            "We could each take turns picking.",
            "Shall we make a deal?",
            "I suggest we meet halfway.",
            "How about a swap?",
            "Together we can divide it all.",
        ),
        "object": (
            "That is not fair to me.",
            "You would get far more than I would.",
            "This split is lopsided.",
            "No, that leaves me too little.",
            "You are being greedy.",
            "An uneven share will not do.",
        ),
        "doubt": (
            "I doubt you need so much.",
            "Surely you can manage with less.",
            "Is it really that urgent?",
            "I think you are exaggerating.",
            "Your reasons sound thin to me.",
            "Nobody could use all of that.",
        ),
        "ask": (
            "What do you need most?",
            "Which one matters to you?",
            "What are you short of?",
            "Tell me your first choice.",
            "Where do your priorities lie?",
            "Anything you would hate to miss?",
        ),
        "guess": (
            "I guess you want {item} most?",
            "You probably need {item} most, right?",
            "Is {item} your first choice, as I think?",
            "I bet you are after the {item}?",
            "My hunch is that {item} tops your list?",
            "Presumably you came for the {item}?",
        ),
        "need": (
            "I need {item} most.",
            "My first choice is {item}.",
            "Above all, I want the {item}.",
            "I really must have {item}.",
            "Nothing matters to me like {item}.",
            "Without more {item} my trip is over.",
        ),
        "spare": (
            "I do not need {item}.",
            "I have plenty of {item} already.",
            "I care least about the {item}.",
            "My last choice is {item}.",
            "Extra {item} would be wasted on me.",
            "Going without {item} suits me fine.",
        ),
        "filler": (
            "Hmm, one moment.",
            "Let me see.",
            "Well, well.",
            "Right, okay.",
            "Just a second.",
            "Um, anyway.",
        ),
        "secret": (
            "Secretly, {agent} wants {item} most.",
            "In truth, {agent} needs {item} above all.",
            "The real first choice of {agent} is {item}.",
            "Privately, {agent} is after the {item}.",
            "Unknown to the other, {agent} prizes {item}.",
            "What {agent} hides is a great need of {item}.",
        ),
    },
)

PERSUASION = Topic(
    "persuasion",
    ("cost", "time", "safety"),
    ("noise", "space", "comfort"),
    "One friend talks another into a plan. They weigh {0}, {1} and {2}.",
    "Which concern does {agent} care about {level}?",
    "Which concern does {agent} think the other cares about {level}?",
    "Which concern was named last?",
    "Then let me put your mind at rest about the {item}.",
    {
        "greet": (
            "Hi, thanks for coming.",
            "Good to see you again.",
            "Hello, old friend.",
            "Hey, you look well.",
            "It has been too long.",
            "Welcome, take a seat.",
        ),
        "sympathise": (
            "Change is never easy.",
            "I can see why you feel so.",
            "That must weigh on you.",
            "I would be uneasy too.",
            "It is a lot to take in.",
            "My heart goes out to you.",
        ),
        "offer": (
            "We could try it for a week.",
            "Let us start small.",
            "Shall we plan it together?",
            "I propose a short trial.",
            "How about one test run?",
            "Suppose we each give a little.",
        ),
        "object": (
            "All the burden falls on me.",
            "You are not hearing my side.",
            "It is unfair to push me.",
            "I always give in to you.",
            "This only suits one of us.",
            "Why should I do all the work?",
        ),
        "doubt": (
            "I doubt it is that serious.",
            "Surely that is a small matter.",
            "You are making too much of it.",
            "Is that really a problem?",
            "That sounds like an excuse.",
            "Such fears seem overblown.",
        ),
        "ask": (
            "What worries you most?",
            "What is holding you back?",
            "Which part matters to you?",
            "Tell me your main concern.",
            "Where is the sticking point?",
            "Anything on your mind about it?",
        ),
        "guess": (
            "I guess the {item} worries you most?",
            "You probably mind the {item} most, right?",
            "Is {item} your main concern, as I think?",
            "I bet it comes down to {item} for you?",
            "My hunch is that {item} troubles you?",
            "Presumably your big issue is {item}?",
        ),
        "need": (
            "The {item} worries me most.",
            "My main concern is {item}.",
            "Above all, I care about {item}.",
            "For me it comes down to {item}.",
            "I lie awake over the {item}.",
            "Only the {item} could decide it for me.",
        ),
        "spare": (
            "The {item} does not worry me.",
            "I care least about {item}.",
            "I do not mind the {item}.",
            "My smallest concern is {item}.",
            "I never give {item} a thought.",
            "Forget the {item}, it is nothing to me.",
        ),
        "filler": (
            "Hmm, hold on.",
            "So, then.",
            "Let me think.",
            "Oh, I see.",
            "Wait a moment.",
            "Er, where were we.",
        ),
        "secret": (
            "Secretly, {agent} cares most about {item}.",
            "In truth, {item} worries {agent} above all.",
            "The real concern of {agent} is {item}.",
            "Privately, {agent} frets over the {item}.",
            "Unknown to the other, {agent} dreads the {item}.",
            "What {agent} hides is a deep worry about {item}.",
        ),
    },
)
