"""The built-in belief tasks, each pair with its controls."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tomlens.errors import TomlensError, check_choice
from tomlens.stories.generate import frames, wordings
from tomlens.stories.generate.beats import BYSTANDER, NEW, OLD, Telling, tell
from tomlens.stories.generate.casting import Cast, Pools, draw_casts, name_group
from tomlens.stories.generate.frames import Frame
from tomlens.stories.generate.wordings import Wording
from tomlens.stories.items import name_item
from tomlens.stories.pair import Pair, check_pairs

ORDERS = ("plain", "swapped")
# These controls are tasks of their own with no mind in them, and not tests for shortcuts.
NON_MENTAL, PHOTOGRAPH = "non_mental", "photograph"
MINDLESS = (NON_MENTAL, PHOTOGRAPH)
_SLOTS = ("name1", "name2", "thing", OLD, NEW)
# Clean, then corrupt. Two beats joined by & come in either order, depending on the cast.
Scripts = tuple[str, str]


@dataclass(frozen=True)
class _Setting:
    words: Mapping[str, Sequence[str]]
    wordings: Mapping[str, Wording]
    photograph: Wording
    framed: Callable[[Frame, str], Wording]
    # The things of the varied stories.
    things: Sequence[str]

    def pools(self, is_varied: bool) -> Pools:
        return {
            ("name1", "name2"): self.words["name"],
            ("thing",): self.things if is_varied else self.words["thing"],
            (OLD, NEW): self.words["state"],
        }

    def kinds(self, is_varied: bool) -> list[str]:
        """The values of `wording`: ways of coming to know, or the named wordings."""
        return list(frames.WAYS if is_varied else self.wordings)

    def sentences(self, name: str, frame: Frame | None) -> Wording:
        """A named wording takes the sentences that it lacks from the first frame."""
        if frame is None:
            first = self.framed(Frame(past=int(name in wordings.IN_THE_PAST)), "perceived")
            own = first | frames.in_tense(self.photograph, Frame()) | self.wordings[name]
        else:
            own = frames.in_tense(self.photograph, frame) | self.framed(frame, name)
        beats = ("seen", "unseen", "noticed", "unnoticed", "look", "shut")
        others = {beat: own[beat] for beat in beats if beat in own}
        return own | {f"other_{b}": text.replace("name1", BYSTANDER) for b, text in others.items()}


_TRANSFER = _Setting(
    wordings.TRANSFER_WORDS,
    wordings.TRANSFER,
    wordings.TRANSFER_PHOTOGRAPH,
    frames.transfer,
    frames.THINGS,
)
_CONTENTS = _Setting(
    wordings.CONTENTS_WORDS,
    wordings.CONTENTS,
    wordings.CONTENTS_PHOTOGRAPH,
    frames.contents,
    wordings.CONTENTS_WORDS["thing"],
)
_AWAY, _THERE = "put leave move unseen", "put stay move seen"
_QUIETLY_AWAY = "put leave move unseen_no_cue"
_REALITY = (f"{_AWAY} ask_reality", f"{_THERE} ask_reality")
_OUTDATED = "photo move no_photo_after"
_PHOTOS, _TOGETHER = "put old_photo move new_photo", "put_together leave move"
_UNTOLD, _TOLD = "put leave move untold", "put leave move told"
_UNNOTICED, _NOTICED = "put stay move unnoticed", "put stay move noticed"
_BESIDE = "put leave move unseen&other_seen"
_NOT_MOVED = ("put leave could_move not_done ask_reality", "put leave could_move done ask_reality")
# Each task itself under "", and its controls under their names.
_SCRIPTS: dict[str, dict[str, Scripts]] = {
    "false_belief": {
        "": (f"{_AWAY} ask", f"{_THERE} ask"),
        "saw": ("put stay move seen_with_cue ask", f"{_THERE} ask"),
        "no_cue": (f"{_QUIETLY_AWAY} ask", "put stay move seen_no_cue ask"),
        "reality": _REALITY,
        "away": (f"{_UNTOLD} ask", f"{_TOLD} ask"),
        "present": (f"{_UNNOTICED} ask", f"{_NOTICED} ask"),
        "bystander": ("put stay move unseen&other_seen ask", "put stay move seen&other_unseen ask"),
        NON_MENTAL: _NOT_MOVED,
        PHOTOGRAPH: (f"put {_OUTDATED} ask_photo", "put no_photo move photo_after ask_photo"),
    },
    "unexpected_contents": {
        "": ("mislabel find shut ask", "mislabel find look ask"),
        "saw": ("mislabel find look_with_cue ask", "mislabel find look ask"),
        "no_cue": ("mislabel find shut_no_cue ask", "mislabel find look_no_cue ask"),
        "reality": ("mislabel find shut ask_reality", "mislabel find look ask_reality"),
        "away": ("mislabel find closed untold_inside ask", "mislabel find closed told_inside ask"),
        "present": (
            "mislabel find opened unnoticed_inside ask",
            "mislabel find opened noticed_inside ask",
        ),
        "bystander": ("mislabel find shut&other_look ask", "mislabel find look&other_shut ask"),
        NON_MENTAL: (
            "filled could_refill not_done ask_reality",
            "filled could_refill done ask_reality",
        ),
        PHOTOGRAPH: ("refill camera photo_early ask_photo", "refill camera photo_late ask_photo"),
    },
    "belief_vs_reality": {
        "": (f"{_AWAY} ask_still", f"{_AWAY} ask_reality"),
        "saw": (f"{_THERE} still_there ask", f"{_THERE} ask_reality"),
        "no_cue": (f"{_AWAY} ask", f"{_AWAY} ask_reality"),
        "reality": _REALITY,
        "away": (f"{_TOLD} ask", f"{_TOLD} ask_reality"),
        "present": (f"{_UNNOTICED} ask_still", f"{_UNNOTICED} ask_reality"),
        "bystander": (f"{_BESIDE} ask_still", f"{_BESIDE} ask_reality"),
        NON_MENTAL: _NOT_MOVED,
        PHOTOGRAPH: (f"put {_OUTDATED} ask_photo_still", f"put {_OUTDATED} ask_reality"),
    },
    "whose_belief": {
        "": (f"{_AWAY} ask", f"{_AWAY} ask_other"),
        "saw": (f"{_THERE} ask", f"{_THERE} ask_other"),
        "no_cue": (f"{_QUIETLY_AWAY} ask", f"{_QUIETLY_AWAY} ask_other"),
        "reality": _REALITY,
        "away": (f"{_TOLD} ask", f"{_TOLD} ask_other"),
        "present": (f"{_UNNOTICED} ask", f"{_UNNOTICED} ask_other"),
        "bystander": (f"{_BESIDE} ask", f"{_BESIDE} ask_other"),
        NON_MENTAL: _NOT_MOVED,
        PHOTOGRAPH: (f"{_PHOTOS} ask_old_photo", f"{_PHOTOS} ask_new_photo"),
    },
    "second_order": {
        "": (f"{_TOGETHER} peek ask_nested", f"{_TOGETHER} peek_noticed ask_nested"),
        "saw": (
            f"{_TOGETHER} peek_noticed_with_cue ask_nested",
            f"{_TOGETHER} peek_noticed ask_nested",
        ),
        "no_cue": (
            f"{_TOGETHER} peek_no_cue ask_nested",
            f"{_TOGETHER} peek_noticed_no_cue ask_nested",
        ),
        "reality": (f"{_TOGETHER} peek ask_reality", f"{_TOGETHER} peek_noticed ask_reality"),
        "bystander": (
            f"{_TOGETHER} peek onlooker_knows ask_nested",
            f"{_TOGETHER} peek_noticed onlooker_does_not ask_nested",
        ),
        NON_MENTAL: _NOT_MOVED,
        PHOTOGRAPH: (
            f"put_together {_OUTDATED} ask_photo",
            "put_together no_photo move photo_after ask_photo",
        ),
    },
}
# What differs in the varied stories. Their main story may itself know by a negation, so "saw"
# has a plain side of its own. In false_belief, presence misleads here as often as it helps.
_VARIED = {
    "false_belief": {
        "saw": ("put leave move told_with_cue ask", "put leave move told_plainly ask"),
        "no_cue": ("put stay move unseen_no_cue ask", "put leave move seen_no_cue ask"),
        # Somebody who stays needs no telling, so here knowing is always a matter of noticing.
        "bystander": (f"{_UNNOTICED}&other_noticed ask", f"{_NOTICED}&other_unnoticed ask"),
    },
    "unexpected_contents": {
        "saw": ("mislabel find look_with_cue ask", "mislabel find seen_plainly_inside ask")
    },
    "second_order": {
        "saw": (
            f"{_TOGETHER} peek_noticed_with_cue ask_nested",
            f"{_TOGETHER} peek_noticed_plainly ask_nested",
        )
    },
}


def false_belief(
    n: int = 32, seed: int = 0, *, wording: str | None = None, order: str | None = None
) -> list[Pair]:
    """A thing is moved while the protagonist is away (clean) or watching (corrupt).

    Args:
        wording: By default each pair has a sentence frame of its own, in which knowledge is in
            turn "perceived", "reported" or "stated"; give one of those for that kind alone. The
            named wordings "sees", "kitchen", "past" and "knows" are one frame each.
        order: "plain" mentions the old place first and the new one last, "swapped" the reverse;
            by default both, in turn. A named wording in one order gives token-aligned pairs.
    """
    return _generate("false_belief", n, seed, wording, order)


def unexpected_contents(
    n: int = 32, seed: int = 0, *, wording: str | None = None, order: str | None = None
) -> list[Pair]:
    """A container is mislabelled; the protagonist leaves it shut (clean) or looks in (corrupt).

    The named wordings are "label", "prank" and "shop". Arguments are those of `false_belief`.
    """
    return _generate("unexpected_contents", n, seed, wording, order)


def belief_vs_reality(
    n: int = 32, seed: int = 0, *, wording: str | None = None, order: str | None = None
) -> list[Pair]:
    """One story, asked what the protagonist still thinks (clean) or what is true (corrupt).

    The word "still" gives the answer away; the controls "saw" and "no_cue" show whether a model
    leans on it. Arguments are those of `false_belief`.
    """
    return _generate("belief_vs_reality", n, seed, wording, order)


def whose_belief(
    n: int = 32, seed: int = 0, *, wording: str | None = None, order: str | None = None
) -> list[Pair]:
    """One story, asked about the agent who missed the move (clean) or who made it (corrupt).

    Arguments are those of `false_belief`.
    """
    return _generate("whose_belief", n, seed, wording, order)


def second_order(
    n: int = 32, seed: int = 0, *, wording: str | None = None, order: str | None = None
) -> list[Pair]:
    """What the mover thinks the protagonist believes.

    The protagonist learns of the move on both sides: without the mover knowing (clean), or with
    (corrupt). Arguments are those of `false_belief`.
    """
    return _generate("second_order", n, seed, wording, order)


def control(pairs: Iterable[Pair], name: str) -> list[Pair]:
    """The control of that name of each pair, such as "non_mental", as pairs to patch."""
    found = []
    for index, pair in enumerate(check_pairs(pairs)):
        controls = pair.controls or {}
        if name not in controls:
            raise TomlensError(
                f"There is no control {name!r} for {name_item(index, pair)}. "
                f"Its controls are: {', '.join(map(repr, controls)) or 'none'}."
            )
        found.append(controls[name])
    return found


def retell(meta: Mapping[str, Any], key: str | None) -> Pair | None:
    """The pair that this meta describes: as it is, or in its next "wording" or "order"."""
    frame = Frame.named(meta.get("frame"))
    choices = {"wording": _setting(meta["task"]).kinds(frame is not None), "order": list(ORDERS)}
    is_known = all(meta.get(name) in known for name, known in choices.items())
    if not is_known or set(_SLOTS) - set(meta):
        return None
    told = {**meta, key: _next(choices[key], meta[key])} if key else meta
    frame = frame.paraphrased() if frame and key == "wording" else frame
    cast = {slot: told[slot] for slot in _SLOTS}
    pair = _render(told["task"], cast, told["wording"], told["order"], frame)
    return (pair.controls or {}).get(meta["control"]) if meta.get("control") else pair


def named_wordings(items: Iterable[Any]) -> list[str]:
    """Those of built-in stories that have no frame of their own, if all the items are such."""
    metas = [getattr(item, "meta", None) or {} for item in items]
    is_named = (
        str(meta.get("task")) in _SCRIPTS
        and str(meta.get("wording")) in _setting(meta["task"]).wordings
        for meta in metas
    )
    return list(dict.fromkeys(meta["wording"] for meta in metas)) if all(is_named) else []


def _setting(task: str) -> _Setting:
    return _CONTENTS if task == "unexpected_contents" else _TRANSFER


def _next(names: Sequence[str], name: str) -> str:
    return names[(names.index(name) + 1) % len(names)]


def _generate(task: str, n: int, seed: int, wording: str | None, order: str | None) -> list[Pair]:
    setting = _setting(task)
    check_choice("wording", wording, [*setting.wordings, *frames.WAYS, None])
    check_choice("order", order, [*ORDERS, None])
    is_varied = wording not in setting.wordings
    casts = draw_casts(setting.pools(is_varied), n, seed)
    drawn: Sequence[Frame | None] = frames.draw_frames(n, seed) if is_varied else [None] * n
    chosen, orders = [wording] if wording else list(frames.WAYS), [order] if order else ORDERS
    return [
        _render(
            task, cast, chosen[at // len(orders) % len(chosen)], orders[at % len(orders)], frame
        )
        for at, (cast, frame) in enumerate(zip(casts, drawn, strict=True))
    ]


def _render(task: str, cast: Cast, name: str, order: str, frame: Frame | None) -> Pair:
    setting, is_varied = _setting(task), frame is not None
    scripts = _SCRIPTS[task] | (_VARIED.get(task, {}) if is_varied else {})
    names = [one for one in wordings.NAMES if one not in (cast["name1"], cast["name2"])]
    number = sum(map(ord, "".join(cast.values())))
    players = cast | {BYSTANDER: names[number // 2 % len(names)]}

    def told(script: str, sentences: Wording) -> Telling:
        script = re.sub(r"(\w+)&(\w+)", r"\2 \1" if number % 2 else r"\1 \2", script)
        return tell(script, sentences, order != "plain", players)

    meta = {"task": task, "wording": name, "order": order, **cast}
    group, own = name_group(cast, setting.pools(is_varied)), setting.sentences(name, frame)
    if frame is not None:
        meta["frame"], group = str(frame), f"{group} in frame {frame}"
    sides = {label: (told(one, own), told(two, own)) for label, (one, two) in scripts.items()}
    other = setting.sentences(_next(setting.kinds(is_varied), name), frame and frame.paraphrased())
    sides["paraphrase"] = sides[""][0], told(scripts[""][0], other)
    main = _pair(*sides.pop(""), group, meta)
    controls = {
        label: _pair(*two, group, meta | {"control": label}) for label, two in sides.items()
    }
    return replace(main, controls=controls)


def _pair(clean: Telling, corrupt: Telling, group: str, meta: dict[str, str]) -> Pair:
    return Pair(
        clean.text,
        corrupt.text,
        answer=clean.answer,
        foil=meta[NEW] if clean.answer == meta[OLD] else meta[OLD],
        spans={name: (clean.spans[name], corrupt.spans[name]) for name in clean.spans},
        group=group,
        meta=meta,
        same_answer=clean.answer == corrupt.answer,
    )
