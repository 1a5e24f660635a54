"""Stories in which a thing is moved four times, with a question on where a watcher thinks it is.

The behavioural tests in `hints.py` and `corrupted.py` use them as questions with four options.
"""

from typing import NamedTuple

from tomlens.stories.generate.wordings import TRANSFER_WORDS
from tomlens.stories.generate.world import World
from tomlens.stories.question import Question
from tomlens.studies.behaviour.tasks.scenarios import scenarios

ORDINALS = ("first", "second", "third", "fourth")
# The words that each role in a story is drawn from. Roles that share a key get different words.
_POOLS = {
    ("name",): TRANSFER_WORDS["name"],
    ("thing",): TRANSFER_WORDS["thing"],
    ORDINALS: TRANSFER_WORDS["state"],
}


class Moves(NamedTuple):
    """A story in which a thing moves to four places, and a watcher leaves after one of the moves.

    Attributes:
        group: The name of the scenario, by which statistics keep its questions together.
        name: The watcher's name.
        world: The record of who saw which move, from which the answer is worked out.
    """

    group: str
    name: str
    thing: str
    places: list[str]
    story: str
    world: World

    @property
    def answer(self) -> str:
        """Where the watcher last saw the thing."""
        return str(self.world.belief(self.name))

    @property
    def stem(self) -> str:
        """The sentence that the answer finishes."""
        return f"{self.name} thinks the {self.thing} is in the"

    def question(self, more: str = "", **meta: object) -> Question:
        """The question on the watcher's belief, with `more` added to the story."""
        asked = f"Where does {self.name} think the {self.thing} is?"
        return Question(
            self.story + more, asked, self.places, self.answer, self.group, meta, stem=self.stem
        )


def moves(n: int, seed: int) -> list[Moves]:
    """Draw n stories. The move after which the watcher leaves rotates from story to story."""
    made = []
    for index, group, cast in scenarios("moves", _POOLS, n, seed):
        name, thing, places = cast["name"], cast["thing"], [cast[role] for role in ORDINALS]
        world, story = World([name]), f"{name} is in the room, watching a {thing}."
        for number, (ordinal, place) in enumerate(zip(ORDINALS, places, strict=True)):
            story += f" The {ordinal} move takes it to the {place}."
            world.happen(place)
            if number == index % 4:
                story += f" {name} leaves the room."
                world.leave(name)
        made.append(Moves(group, name, thing, places, story, world))
    return made
