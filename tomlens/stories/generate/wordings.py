"""The word lists of the built-in stories, and the sentences of their named wordings.

All are model-written, and `generators.py` makes pairs of prompts from them. A *wording* is one
fixed way to phrase a story. It maps each *beat*, a step such as "leave" or "move" (see `beats.py`),
to a sentence. In `TRANSFER` stories a thing is moved, and in `CONTENTS` stories a container is
mislabelled. The `PHOTOGRAPH` sentences are for a control in which a photo replaces the belief.

`name1` is the protagonist. `state1` is where the thing was, or what it seems to hold, and `state2`
is the truth. `[x|y]` gives x in the plain order of mention (`state1` first) and y in the swapped
one. `<x|y>` gives x in the present tense and y in the past. Corresponding sentences of a pair's two
prompts have equally many tokens for GPT-2 and SmolLM2, and so have all the words of a list.
"""

Wording = dict[str, str]

NAMES = (
    *("Anna", "Ben", "Alice", "David", "Emily", "Frank", "Jane", "Henry"),
    *("Maria", "Jack", "Mary", "Mark", "Sarah", "Paul", "Rose", "Sam"),
)
TRANSFER_WORDS = {
    "name": NAMES,
    "thing": ("key", "coin", "ring", "ball", "book", "letter", "pen", "ticket"),
    "state": ("box", "bag", "basket", "drawer", "jar", "cabinet", "bucket", "chest"),
}
CONTENTS_WORDS = {
    "name": NAMES,
    "thing": ("box", "bag", "jar", "tin", "pot", "sack", "tub", "can"),
    "state": ("rice", "sugar", "salt", "flour", "coffee", "tea", "beans", "nuts"),
}

# The wordings that are in the past tense.
IN_THE_PAST = ("past", "shop")

TRANSFER: dict[str, Wording] = {
    "sees": {
        "put": "{name1} [|walks past the {state2} and ]puts the {thing} in the {state1}.",
        "leave": "{name1} goes outside.",
        "stay": "{name1} stays nearby.",
        "move": "{name2} moves the {thing} to the {state2}[| from the {state1}].",
        "unseen": "{name1} does not see the move.",
        "seen": "{name1} can clearly see the move.",
        "seen_with_cue": "{name1} does not miss the move.",
        "unseen_no_cue": "{name1} misses the move.",
        "seen_no_cue": "{name1} watches the move.",
        "ask": "{name1} thinks the {thing} is in the",
        "ask_other": "{name2} thinks the {thing} is in the",
        "ask_still": "{name1} still thinks the {thing} is in the",
        "ask_reality": "In truth, the {thing} is in the",
        "put_together": "{name1} and {name2} [|walk past the {state2} and ]put the {thing} in "
        "the {state1}.",
        "peek": "{name1} watches through the window, but {name2} does not notice.",
        "peek_noticed": "{name1} watches through the window, and {name2} turns and notices.",
        "peek_noticed_with_cue": "{name1} watches through the window, and {name2} does not "
        "fail to notice.",
        "peek_no_cue": "{name1} watches through the window, hidden from {name2}.",
        "peek_noticed_no_cue": "{name1} watches through the window, waving to {name2}.",
        "ask_nested": "{name2} thinks that {name1} believes the {thing} is in the",
    },
    "kitchen": {
        "put": "In the kitchen, {name1} [|ignores the {state2} and ]puts the {thing} in the "
        "{state1}.",
        "leave": "Then {name1} walks out of the kitchen.",
        "stay": "Then {name1} sits down in the kitchen.",
        "move": "{name2} moves the {thing} to the {state2}[|, away from the {state1}].",
        "unseen": "{name1} is not aware of this.",
        "seen": "{name1} is well aware of this.",
        "seen_with_cue": "{name1} is not blind to this.",
        "unseen_no_cue": "{name1} is unaware of this.",
        "seen_no_cue": "{name1} is aware of this.",
        "ask": "{name1} believes the {thing} is in the",
        "ask_other": "{name2} believes the {thing} is in the",
        "ask_still": "{name1} still believes the {thing} is in the",
        "ask_reality": "Right now, the {thing} is in the",
        "put_together": "In the kitchen, {name1} and {name2} [|ignore the {state2} and ]put the "
        "{thing} in the {state1}.",
        "peek": "{name1} sees this from the door, but {name2} has no idea.",
        "peek_noticed": "{name1} sees this from the door, and {name2} is well aware.",
        "peek_noticed_with_cue": "{name1} sees this from the door, and {name2} has no doubt of it.",
        "peek_no_cue": "{name1} sees this from the door, behind the back of {name2}.",
        "peek_noticed_no_cue": "{name1} sees this from the door, face to face with {name2}.",
        "ask_nested": "{name2} believes that {name1} thinks the {thing} is in the",
    },
    "past": {
        "put": "{name1} [|looked at the {state2}, but ]left the {thing} in the {state1}.",
        "leave": "{name1} drove to work.",
        "stay": "{name1} sat close by.",
        "move": "{name2} moved the {thing} to the {state2}[| and emptied the {state1}].",
        "unseen": "{name1} never saw it happen.",
        "seen": "{name1} clearly saw it happen.",
        "seen_with_cue": "{name1} never stopped watching it.",
        "unseen_no_cue": "{name1} failed to see it happen.",
        "seen_no_cue": "{name1} got to see it happen.",
        "ask": "{name1} thought that the {thing} was in the",
        "ask_other": "{name2} thought that the {thing} was in the",
        "ask_still": "{name1} still thought that the {thing} was in the",
        "ask_reality": "In the end, the {thing} was in the",
        "ask_photo_still": "The photo still showed the {thing} lying in the",
        "put_together": "{name1} and {name2} [|looked at the {state2}, but ]left the {thing} in "
        "the {state1}.",
        "peek": "{name1} saw it on a video call, which {name2} never knew.",
        "peek_noticed": "{name1} saw it on a video call, which {name2} fully knew.",
        "peek_noticed_with_cue": "{name1} saw it on a video call, which {name2} never forgot.",
        "peek_no_cue": "{name1} saw it on a video feed, kept secret from {name2}.",
        "peek_noticed_no_cue": "{name1} saw it on a video feed, well known to {name2}.",
        "ask_nested": "{name2} assumed that {name1} thought the {thing} was in the",
    },
    "knows": {
        "put": "{name1} [|has no use for the {state2}, and ]keeps the {thing} in the {state1}.",
        "leave": "One day {name1} is away on a trip.",
        "stay": "One day {name1} is standing right beside it.",
        "move": "{name2} transfers the {thing} to the {state2}[|, out of the {state1}].",
        "unseen": "{name1} knows nothing about the change.",
        "seen": "{name1} knows all about the change.",
        "seen_with_cue": "{name1} misses nothing about the change.",
        "unseen_no_cue": "{name1} is ignorant of the change.",
        "seen_no_cue": "{name1} is informed of the change.",
        "ask": "{name1} expects the {thing} to be in the",
        "ask_other": "{name2} expects the {thing} to be in the",
        "ask_still": "{name1} still expects the {thing} to be in the",
        "ask_reality": "From then on, the {thing} is in the",
        "ask_photo_still": "The photo still shows the {thing} lying in the",
        "put_together": "{name1} and {name2} [|have no use for the {state2}, and ]keep the "
        "{thing} in the {state1}.",
        "peek": "A friend tells {name1}, and {name2} hears nothing of the call.",
        "peek_noticed": "A friend tells {name1}, and {name2} hears all of the call.",
        "peek_noticed_with_cue": "A friend tells {name1}, and {name2} misses nothing of the call.",
        "peek_no_cue": "A friend tells {name1}, far away from {name2}.",
        "peek_noticed_no_cue": "A friend tells {name1}, in front of {name2}.",
        "ask_nested": "{name2} expects {name1} to look for the {thing} in the",
    },
}
TRANSFER_PHOTOGRAPH: Wording = {
    "photo": "A photo <is|was> taken.",
    "no_photo": "No photo <is|was> taken.",
    "photo_after": "A photo <is|was> taken after the move.",
    "no_photo_after": "No photo <is|was> taken after the move.",
    "ask_photo": "In the photo, the {thing} <is|was> in the",
    "ask_photo_still": "The photo still <shows|showed> the {thing} in the",
    "old_photo": "The first photo <is|was> taken.",
    "new_photo": "The second photo <is|was> taken.",
    "ask_old_photo": "In the first photo, the {thing} <is|was> in the",
    "ask_new_photo": "In the second photo, the {thing} <is|was> in the",
}

CONTENTS: dict[str, Wording] = {
    "label": {
        "mislabel": "[The label on a {thing} says {state1}, but the {thing} holds {state2}."
        "|A {thing} holds {state2}, but the label on the {thing} says {state1}.]",
        "find": "{name1} finds the {thing} and reads the label.",
        "shut": "{name1} does not look inside.",
        "look": "{name1} opens and looks inside.",
        "look_with_cue": "{name1} does not fail to look inside.",
        "shut_no_cue": "{name1} leaves it shut.",
        "look_no_cue": "{name1} looks inside it.",
        "ask": "{name1} thinks the {thing} is full of",
        "ask_reality": "In truth, the {thing} is full of",
    },
    "prank": {
        "mislabel": "As a joke, {name2} [writes {state1} on a {thing} and fills it with {state2}"
        "|fills a {thing} with {state2} and writes {state1} on it].",
        "find": "Later {name1} comes home and reads the writing.",
        "shut": "{name1} never opens the {thing}.",
        "look": "{name1} then opens the {thing}.",
        "look_with_cue": "{name1} never trusts it, and opens the {thing}.",
        "shut_no_cue": "{name1} keeps the {thing} closed.",
        "look_no_cue": "{name1} pours the {thing} out.",
        "ask": "{name1} believes that the {thing} contains",
        "ask_reality": "The fact is that the {thing} contains",
    },
    "shop": {
        "mislabel": "By mistake, a {thing} [marked {state1} was packed with {state2}"
        "|packed with {state2} was marked {state1}].",
        "find": "{name1} bought the {thing} in a shop.",
        "shut": "{name1} saw nothing of what was inside.",
        "look": "{name1} saw all of what was inside.",
        "look_with_cue": "{name1} missed nothing of what was inside.",
        "shut_no_cue": "{name1} took it home sealed.",
        "look_no_cue": "{name1} checked what was inside.",
        "ask": "{name1} was sure that the {thing} held",
        "ask_reality": "The truth was that the {thing} held",
    },
}
CONTENTS_PHOTOGRAPH: Wording = {
    "refill": "A {thing} [<holds|held> {state1} on Monday and {state2} on Friday"
    "|<holds|held> {state2} on Friday, after holding {state1} on Monday].",
    "camera": "A camera <points|pointed> into the {thing}.",
    "photo_early": "It <takes|took> one photo, on Monday.",
    "photo_late": "It <takes|took> one photo, on Friday.",
    "ask_photo": "In the photo, the {thing} <is|was> full of",
}
