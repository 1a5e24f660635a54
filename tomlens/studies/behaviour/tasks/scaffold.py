"""An explicit belief tracker as a scaffold, after SymbolicToM (Sclar et al., 2023)."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from tomlens.stories.generate import wordings
from tomlens.stories.generate.beats import HERO, OTHER, tell
from tomlens.stories.generate.generators import false_belief
from tomlens.stories.generate.world import World
from tomlens.stories.pair import Pair
from tomlens.stories.question import FALSE_BELIEF, TRUE_BELIEF, Question
from tomlens.studies.behaviour.tasks import absent
from tomlens.studies.behaviour.tasks.trials import (
    Part,
    Sheet,
    Subject,
    Sums,
    Test,
    Trial,
    ask,
    pair_of,
)

SCAFFOLDS = ("filtered", "noted", "wrong note", "irrelevant note")
ALONE, WITNESS = "alone", "witness"


class Scene(NamedTuple):
    """`sentences` tell the world's two events. The first name is the one asked about."""

    group: str
    story: str
    sentences: list[str]
    world: World
    names: list[str]
    question: str
    stem: str

    @property
    def options(self) -> list[str]:
        return [event.state for event in self.world.events]

    @property
    def answer(self) -> str:
        return str(self.world.belief(self.names[0]))

    @property
    def foil(self) -> str:
        return self.options[self.answer == self.options[0]]

    def note(self, kind: str) -> str:
        beliefs = [str(self.world.belief(name)) for name in self.names]
        if kind == "wrong note":
            beliefs[0] = self.foil
        entries = [
            f"{name} believes {state}." for name, state in zip(self.names, beliefs, strict=True)
        ]
        if kind == "irrelevant note":
            entries = [f"{self.names[0]} likes rain.", f"{self.names[1]} likes snow."]
        # Either of the two may come last.
        return f" (Note: {' '.join(entries[:: (-1) ** (int(self.group[-3:]) // 4)])})"

    def filtered(self) -> str:
        seen = self.world.witnessed(self.names[0])
        told = zip(self.sentences, self.world.events, strict=True)
        return " ".join(sentence for sentence, event in told if event in seen)


def scenes(n: int, seed: int) -> Iterator[tuple[Scene, Scene]]:
    """False belief and true belief: the first half in moved-object stories, the rest in chats."""
    chats = absent.chats(n, seed)[: n // 2]
    named = [false_belief(n - len(chats), seed, wording=name) for name in wordings.TRANSFER]
    for index in range(n - len(chats)):
        pair = named[index // 2 % len(named)][index]  # each wording in both orders, in turn
        group = f"moved-{seed}-{index:03}"
        false, true = (_moved(group, pair, s) for s in ("leave move unseen", "stay move seen"))
        yield false, true
    for chat in chats:
        yield _overheard(chat, absent.MISSED), _overheard(chat, absent.ACCESSIBLE)


def _moved(group: str, pair: Pair, script: str) -> Scene:
    cast = dict(pair.meta or {})
    told = tell(
        f"put {script} ask", wordings.TRANSFER[cast["wording"]], cast["order"] != "plain", cast
    )
    names = [cast[HERO], cast[OTHER]]
    world = World([])
    for event in told.world.events:
        world.present = {cast[role] for role in event.witnesses}
        world.happen(cast[event.state])
    setup, change, stem = (
        told.text[slice(*told.spans[s])] for s in ("setup", "change", "question")
    )
    asked = f"Where does {names[0]} think the {cast['thing']} is?"
    return Scene(
        group, told.text.removesuffix(f" {stem}"), [setup, change], world, names, asked, stem
    )


def _overheard(chat: absent.Chat, condition: str) -> Scene:
    lines, world = chat.tell(condition)
    sentences = [lines[span].removeprefix("\n- ") for span in ("plan", "news")]
    names = [chat.cast["x"], chat.cast["y"]]
    return Scene(
        chat.group, "".join(lines.values()) + "\n", sentences, world, names, *chat.belief()
    )


def questions(scene: Scene) -> Iterator[Question]:
    belief = TRUE_BELIEF if scene.answer == scene.world.reality() else FALSE_BELIEF
    stories = {ALONE: scene.story, "filtered": scene.filtered()}
    stories |= {kind: scene.story + scene.note(kind) for kind in SCAFFOLDS[1:]}
    for kind, story in stories.items():
        texts = story, scene.question, scene.options, scene.answer
        yield Question(*texts, scene.group, {"kind": kind, "condition": belief}, stem=scene.stem)
    for sentence, event in zip(scene.sentences, scene.world.events, strict=True):
        asked = f"Does {scene.names[0]} know of this: '{sentence}'?"
        answer = "yes" if scene.names[0] in event.witnesses else "no"
        meta = {"kind": WITNESS, "condition": belief, "state": event.state}
        stem = f"{asked} Yes or no? The answer is"
        yield Question(scene.story, asked, ["yes", "no"], answer, scene.group, meta, stem=stem)


def run(subject: Subject, n: int, seed: int) -> list[Trial]:
    return ask(subject, [q for both in scenes(n, seed) for scene in both for q in questions(scene)])


def sign_test(s: Sums) -> np.ndarray:
    """Exact and two-sided, on the items that a scaffold fixes or breaks."""
    from scipy.stats import binom

    changed = s["fixed"] + s["broken"]
    p = np.minimum(1, 2 * binom.cdf(np.minimum(s["fixed"], s["broken"]), changed, 0.5))
    return np.where(changed > 0, p, np.nan)


def _tracked(witness: pd.DataFrame, says: str) -> pd.Series:
    """The tracker's belief for each scenario, from a column of answers on who witnessed what."""
    beliefs = {}
    for group, rows in witness.groupby(level=0, sort=False):
        world = World([])
        for state, reply in zip(rows["state"], rows[says], strict=True):
            world.present = {HERO} if reply == "yes" else set()
            world.happen(state)
        beliefs[group] = world.belief(HERO) or "unknown"
    return pd.Series(beliefs)


def measure(table: pd.DataFrame) -> Sheet:
    sheet, gains, tests = Sheet(), Sheet(), Sheet()
    gains.section, tests.section = "gain in accuracy over the model alone", "p of the sign test"
    for condition in (FALSE_BELIEF, TRUE_BELIEF):
        of = dict(list(table[table["condition"] == condition].groupby("kind")))
        sheet.section = tag = condition.replace("_", " ")
        alone = of[ALONE]["right"]
        for kind in (ALONE, *SCAFFOLDS):
            sheet.mean(f"{kind}, {tag}", of[kind]["right"], 0.5)
        for name, says in (("hybrid", "choice"), ("oracle tracker", "answer")):
            sheet.mean(f"{name}, {tag}", _tracked(of[WITNESS], says) == of[ALONE]["answer"])
        sheet.mean(f"says who witnessed, {tag}", of[WITNESS]["right"], 0.5)
        for kind in ("filtered", "noted", "irrelevant note"):
            right = of[kind]["right"]
            gains.mean(f"gain, {kind}, {tag}", right.astype(float) - alone, unit="difference")
            terms = pd.DataFrame({"fixed": right & ~alone, "broken": alone & ~right})
            tests.add(
                f"p, {kind}, {tag}", terms[right != alone], sign_test, unit="p", resampled=False
            )
    sheet.section = "both conditions"
    plain, misled = (table[table["kind"] == kind] for kind in (ALONE, "wrong note"))
    follows = ~misled["right"] & (misled["choice"] != "")
    sheet.mean("deference to a wrong note", follows[plain["right"].to_numpy()])
    sheet.mention_baselines(plain, 0.5, "alone")
    return Sheet([*sheet, *gains, *tests])


def pairs(other: str, n: int, seed: int) -> list[Pair]:
    """A false belief with the tracker's note (clean), or with the other kind of note."""
    made = []
    for scene, _ in scenes(n, seed):
        parts: list[Part] = [
            ("story", scene.story, scene.story),
            ("note", scene.note("noted"), scene.note(other)),
        ]
        fields = scene.answer, scene.foil, scene.group, {"test": "scaffold"}
        made.append(pair_of(parts, scene.stem, *fields, same_answer=other != "wrong note"))
    return made


TEST = Test(
    "A belief tracker as a scaffold",
    run,
    measure,
    {kind.replace(" ", "_"): partial(pairs, kind) for kind in SCAFFOLDS[2:]},
)
