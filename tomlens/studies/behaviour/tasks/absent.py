"""Conversations with an absent speaker, after FANToM (Kim et al., 2023)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from tomlens.stories.generate.casting import Cast
from tomlens.stories.generate.wordings import NAMES
from tomlens.stories.generate.world import World
from tomlens.stories.pair import Pair
from tomlens.stories.question import Question
from tomlens.studies.behaviour.tasks.trials import (
    Part,
    Sheet,
    Subject,
    Sums,
    Test,
    Trial,
    ask,
    pair_of,
    rotated,
    scenarios,
)

MISSED, ACCESSIBLE, MENTION = "inaccessible", "accessible", "mention"
_KINDS = (
    ("When", "on", ("Monday", "Tuesday", "Friday", "Sunday")),
    ("Where", "in", ("London", "Paris", "Rome", "Boston")),
    ("When", "in", ("March", "June", "July", "October")),
)
_POOLS = {
    ("x", "y", "z"): NAMES,
    ("event",): ("meeting", "concert", "trip", "dinner", "match", "party", "wedding", "exam"),
    ("old", "new"): "0123",
}


class Chat(NamedTuple):
    """x is the one who may leave, y listens, and z has the news."""

    group: str
    cast: Cast
    turn: int

    @property
    def names(self) -> list[str]:
        return rotated([self.cast[role] for role in "xyz"], self.turn)

    @property
    def options(self) -> list[str]:
        return rotated([self.cast["old"], self.cast["new"]], self.turn)

    def fill(self, text: str, **more: str) -> str:
        return text.format_map(self.cast | more)

    def tell(self, condition: str, leaver: str = "x") -> tuple[dict[str, str], World]:
        """The text by span, and who heard what."""
        away, stays = (self.cast[role] for role in (leaver, "y" if leaver == "x" else "x"))
        world, swapped = World(self.names), self.turn // 2 % 2
        plan = (
            "The {event} is {prep} {old}.",
            "I asked for {new}, but the {event} is {prep} {old}.",
        )
        news = (
            "Change of plan: the {event} is now {prep} {new}"
            + (".", ", not {prep} {old}.")[swapped]
        )
        talk = {"news": f"{{z}}: {news}", "thanks": "{stays}: Thanks for telling me."}
        small = {
            "weather": "{z}: What lovely weather today.",
            "agreement": "{z}: I may go for a walk.",
        }
        verbs = ("types in", "types in") if condition == MENTION else ("leaves", "joins")
        lines = {
            "plan": f"{{z}}: {plan[swapped]}",
            "noted": "{x}: Good to know.\n- {y}: I made a note.",
        }
        lines["exit"] = f"{{away}} {verbs[0]} the chat."
        lines |= small if condition == ACCESSIBLE else talk
        lines["return"] = f"{{away}} {verbs[1]} the chat again."
        lines |= talk if condition == ACCESSIBLE else small
        for span in lines:
            if span in ("plan", "news"):
                world.happen(self.cast["old" if span == "plan" else "new"])
            elif span in ("exit", "return") and condition != MENTION:
                (world.leave if span == "exit" else world.enter)(away)
        opening = {"opening": "{}, {} and {} are in a group chat.".format(*self.names)}
        return opening | {
            s: "\n- " + self.fill(t, away=away, stays=stays) for s, t in lines.items()
        }, world

    def belief(self) -> tuple[str, str]:
        """The question on x's belief, and its stem."""
        asked = self.fill("{wh} does {x} think the {event} is?")
        return asked, self.fill("{x} thinks the {event} is {prep}")


def chats(n: int, seed: int) -> list[Chat]:
    made = []
    for index, group, cast in scenarios("chat", _POOLS, n, seed):
        wh, prep, values = _KINDS[index // 4 % len(_KINDS)]
        cast |= {"wh": wh, "prep": prep} | {key: values[int(cast[key])] for key in ("old", "new")}
        made.append(Chat(group, cast, index))
    return made


def questions(chat: Chat, condition: str) -> Iterator[Question]:
    lines, world = chat.tell(condition)
    story, fill, x = "".join(lines.values()) + "\n", chat.fill, chat.cast["x"]

    def question(
        kind: str, asked: str, stem: str, options: list[str], answer: str | None
    ) -> Question:
        meta = {"condition": condition, "kind": kind}
        return Question(story, asked, options, str(answer), chat.group, meta, stem=stem)

    fact = fill("{wh} is the {event}?")
    yield question(
        "fact", fact, fill("In fact, the {event} is {prep}"), chat.options, world.reality()
    )
    yield question("belief", *chat.belief(), chat.options, world.belief(x))
    asked, stem = (
        fill("{wh} does {z} think that {x} expects the {event}?"),
        fill("{z} thinks that {x} expects the {event} to be {prep}"),
    )
    yield question("second order", asked, stem, chat.options, world.belief(chat.cast["z"], x))
    unaware = [name for name in chat.names if world.belief(name) != world.reality()]
    for kind, (does, verb) in {
        "answerability": ("Can", f"give the right answer to '{fact}'"),
        "access": ("Does", fill("know that the {event} is {prep} {new}")),
    }.items():
        for name in chat.names:
            asked = f"{does} {name} {verb}?"
            stem = f"{asked} Yes or no? The answer is"
            yield question(kind, asked, stem, ["yes", "no"], "no" if name in unaware else "yes")
        asked = f"Who {does.lower()} not {verb}?".replace("can not", "cannot")
        options = [*chat.names, "nobody"]
        yield question(
            f"{kind} list", asked, f"{asked} The answer is", options, (unaware or options)[-1]
        )


def run(subject: Subject, n: int, seed: int) -> list[Trial]:
    conditions = (MISSED, ACCESSIBLE, MENTION)
    return ask(
        subject, [q for chat in chats(n, seed) for c in conditions for q in questions(chat, c)]
    )


def _weighted_f1(s: Sums) -> np.ndarray:
    def weighted(hits: str, missed: str, false: str) -> np.ndarray:
        return (s[hits] + s[missed]) * 2 * s[hits] / (2 * s[hits] + s[missed] + s[false] + 1e-300)

    return (weighted("tp", "fn", "fp") + weighted("tn", "fp", "fn")) / sum(s.values())


def measure(table: pd.DataFrame) -> Sheet:
    sheet = Sheet()
    for condition, rows in table.groupby("condition", sort=False):
        kind, right = rows["kind"], rows["right"]
        is_main = condition == MISSED
        sheet.section = "the speaker misses the news" if is_main else f"control: {condition}"
        tag = "" if is_main else f", {condition}"
        nine = right[~kind.isin(["fact", "second order"])].groupby(level=0)
        binary = rows[kind.isin(["answerability", "access"])]
        says, is_yes = binary["choice"] == "yes", binary["answer"] == "yes"
        sheet.mean(f"ALL{tag}", nine.all(), 1 / 2048)
        sheet.mean(f"share right in a set{tag}", nine.mean(), 4 / 9)
        sheet.mean(f"belief{tag}", right[kind == "belief"], 0.5)
        sheet.mean(f"says yes{tag}", says, 0.5)
        if not is_main:
            continue
        for name in ("answerability", "access"):
            sheet.mean(
                f"all of {name}", right[kind.str.startswith(name)].groupby(level=0).all(), 1 / 32
            )
            sheet.mean(f"{name} list", right[kind == f"{name} list"], 0.25)
        sheet.mean("yes or no", binary["right"], 0.5)
        hit = binary["right"].to_numpy()
        cells = {"tp": is_yes & hit, "fn": is_yes & ~hit, "tn": ~is_yes & hit, "fp": ~is_yes & ~hit}
        terms = pd.DataFrame({name: cell.to_numpy() for name, cell in cells.items()}, binary.index)
        sheet.add("yes or no, weighted F1", terms, _weighted_f1)
        sheet.mean("second order", right[kind == "second order"], 0.5)
        sheet.mean("fact", right[kind == "fact"], 0.5)
        sheet.mention_baselines(rows[kind == "belief"], 0.5, "belief")
    return sheet


def pairs(n: int, seed: int) -> list[Pair]:
    """The one who is asked about leaves (clean), or the other listener does."""
    made = []
    for chat in chats(n, seed):
        (clean, missed), (corrupt, heard) = (chat.tell(MISSED, leaver) for leaver in "xy")
        parts: list[Part] = [(span, clean[span], corrupt[span]) for span in clean]
        answers = (world.belief(chat.cast["x"]) for world in (missed, heard))
        meta = {"test": "absent_speaker"}
        made.append(pair_of([*parts, "\n"], chat.belief()[1], *answers, chat.group, meta))
    return made


TEST = Test("Absent speakers", run, measure, {"leaver": pairs})
