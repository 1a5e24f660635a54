"""Telling a story from a script, and simulating it to find the answer to its question.

A beat is one sentence of a story, under a name such as "leave" or "move", and a script is a list of
beats that ends in a question. Each beat also acts on a `World`. So the text and its answer come
from the same script, and cannot disagree.

`generators.py` holds the scripts. The sentences come from a *wording*, which maps each beat to a
template, and a *cast* gives the word for each slot of the templates. Each sentence belongs to a
*span*, a named part of the story such as "setup", at which methods can patch.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tomlens.stories.generate.wordings import Wording
from tomlens.stories.generate.world import World
from tomlens.stories.pair import Range

# The agents. The people are named by their slots: the protagonist, the one who moves the thing, and
# a third person. A camera is a witness whose "belief" is what its photograph shows.
HERO, OTHER, CAMERA, NEW_CAMERA = "name1", "name2", "camera", "new camera"
BYSTANDER = "name3"
# The slots of the two states: where the thing was or what the label says, and then the truth.
OLD, NEW = "state1", "state2"


def _mislabel(world: World) -> None:
    """Fill a container while the protagonist is away, and give it a misleading label."""
    world.leave(HERO)
    world.happen(NEW)
    world.happen(OLD, real=False)


def _look(world: World) -> None:
    """Let the protagonist see the true contents."""
    world.enter(HERO)
    world.happen(world.reality())


def _refill(world: World) -> None:
    """Fill a container with one thing, and later with another."""
    world.happen(OLD)
    world.happen(NEW)


# For each span of a story: the beats that can stand in it, and what they do to the world. One key
# lists several beats with the same effect. The action of a question returns the answer. A beat
# "with_cue" has a negation although the person knows, and one with "no_cue" has no negation.
_SPANS: dict[str, dict[str, Callable[[World], object]]] = {
    "setup": {
        "put put_together filled": lambda world: world.happen(OLD),
        "mislabel": _mislabel,
        "refill": _refill,
    },
    "presence": {
        "leave": lambda world: world.leave(HERO),
        "find": lambda world: world.saw(HERO),
        "photo old_photo": lambda world: world.saw(CAMERA),
        "stay no_photo camera closed opened could_refill": lambda world: None,
    },
    "change": {
        "move": lambda world: world.happen(NEW),
        "could_move": lambda world: None,
    },
    "witness": {
        "unseen unseen_no_cue untold unnoticed": lambda world: world.missed(HERO),
        "seen seen_with_cue seen_no_cue seen_plainly noticed": lambda world: world.saw(HERO),
        "told told_with_cue told_plainly": lambda world: world.saw(HERO),
        "other_seen other_noticed other_look": lambda world: world.saw(BYSTANDER),
        "other_unseen other_unnoticed other_shut": lambda world: world.missed(BYSTANDER),
        "done": lambda world: world.happen(NEW),
        "not_done onlooker_knows onlooker_does_not": lambda world: None,
        "peek peek_no_cue": lambda world: world.saw(HERO, noticed=False),
        "peek_noticed peek_noticed_with_cue": lambda world: world.saw(HERO),
        "peek_noticed_no_cue peek_noticed_plainly": lambda world: world.saw(HERO),
        "look look_with_cue look_no_cue told_inside noticed_inside seen_plainly_inside": _look,
        "photo_after photo_late": lambda world: world.saw(CAMERA),
        "photo_early": lambda world: world.events[0].witnesses.add(CAMERA),
        "new_photo": lambda world: world.saw(NEW_CAMERA),
        "shut shut_no_cue untold_inside unnoticed_inside no_photo_after": lambda world: None,
    },
    "question": {
        "ask ask_still": lambda world: world.belief(HERO),
        "still_there": lambda world: None,
        "ask_other": lambda world: world.belief(OTHER),
        "ask_nested": lambda world: world.belief(OTHER, HERO),
        "ask_reality": World.reality,
        "ask_photo ask_photo_still ask_old_photo": lambda world: world.belief(CAMERA),
        "ask_new_photo": lambda world: world.belief(NEW_CAMERA),
    },
}
_BEATS = {
    beat: (span, action)
    for span, actions in _SPANS.items()
    for beats, action in actions.items()
    for beat in beats.split()
}


class ToldStory(NamedTuple):
    """A story's text, the range of each of its spans, its answer, and the world at its end."""

    text: str
    spans: dict[str, Range]
    answer: str
    world: World


def tell(script: str, wording: Wording, swapped: bool, cast: Mapping[str, str]) -> ToldStory:
    """Write out a script's sentences, and simulate its events.

    Args:
        script: The names of the beats, separated by spaces.
        wording: The template of each beat's sentence.
        swapped: Whether the two states are mentioned in the swapped order.
        cast: The word for each slot of the templates.
    """
    world = World([HERO, OTHER])
    text, spans, outcome = "", dict[str, Range](), None
    for beat in script.split():
        span, action = _BEATS[beat]
        outcome = action(world)
        # "[x|y]" gives x in the plain order of mention, and y in the swapped one.
        template = re.sub(r"\[(.*?)\|(.*?)\]", r"\2" if swapped else r"\1", wording[beat])
        sentence = template.format_map(cast)
        text = f"{text} {sentence}".lstrip()
        spans[span] = (spans[span][0] if span in spans else len(text) - len(sentence), len(text))
    return ToldStory(text, spans, cast[str(outcome)], world)
