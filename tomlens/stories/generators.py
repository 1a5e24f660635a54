"""The built-in belief tasks, each pair with its controls."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tomlens.errors import TomlensError, check_choice
from tomlens.stories import wordings
from tomlens.stories.beats import NEW, OLD, Telling, tell
from tomlens.stories.casting import Cast, Pools, draw_casts, name_group
from tomlens.stories.items import name_item
from tomlens.stories.pair import Pair, check_pairs
from tomlens.stories.wordings import Wording

ORDERS = ("plain", "swapped")
# The control that is a task of its own, for comparison, and not a test for shortcuts.
NON_MENTAL = "photograph"
_SLOTS = {"name1", "name2", "thing", OLD, NEW}
Scripts = tuple[str, str]  # clean, corrupt


@dataclass(frozen=True)
class _Setting:
    words: Mapping[str, Sequence[str]]
    wordings: Mapping[str, Wording]
    photograph: Wording

    @property
    def pools(self) -> Pools:
        words = self.words
        return {
            ("name1", "name2"): words["name"],
            ("thing",): words["thing"],
            (OLD, NEW): words["state"],
        }


_TRANSFER = _Setting(wordings.TRANSFER_WORDS, wordings.TRANSFER, wordings.TRANSFER_PHOTOGRAPH)
_CONTENTS = _Setting(wordings.CONTENTS_WORDS, wordings.CONTENTS, wordings.CONTENTS_PHOTOGRAPH)
_AWAY, _THERE = "put leave move unseen", "put stay move seen"
_QUIETLY_AWAY = "put leave move unseen_no_cue"
_REALITY = (f"{_AWAY} ask_reality", f"{_THERE} ask_reality")
_OUTDATED = "photo move no_photo_after"
_PHOTOS, _TOGETHER = "put old_photo move new_photo", "put_together leave move"
# Each task itself under "", and its controls under their names.
_SCRIPTS: dict[str, dict[str, Scripts]] = {
    "false_belief": {
        "": (f"{_AWAY} ask", f"{_THERE} ask"),
        "saw": ("put stay move seen_with_cue ask", f"{_THERE} ask"),
        "no_cue": (f"{_QUIETLY_AWAY} ask", "put stay move seen_no_cue ask"),
        "reality": _REALITY,
        NON_MENTAL: (f"put {_OUTDATED} ask_photo", "put no_photo move photo_after ask_photo"),
    },
    "unexpected_contents": {
        "": ("mislabel find shut ask", "mislabel find look ask"),
        "saw": ("mislabel find look_with_cue ask", "mislabel find look ask"),
        "no_cue": ("mislabel find shut_no_cue ask", "mislabel find look_no_cue ask"),
        "reality": ("mislabel find shut ask_reality", "mislabel find look ask_reality"),
        NON_MENTAL: ("refill camera photo_early ask_photo", "refill camera photo_late ask_photo"),
    },
    "belief_vs_reality": {
        "": (f"{_AWAY} ask_still", f"{_AWAY} ask_reality"),
        "saw": (f"{_THERE} ask_still", f"{_THERE} ask_reality"),
        "no_cue": (f"{_AWAY} ask", f"{_AWAY} ask_reality"),
        "reality": _REALITY,
        NON_MENTAL: (f"put {_OUTDATED} ask_photo_still", f"put {_OUTDATED} ask_reality"),
    },
    "whose_belief": {
        "": (f"{_AWAY} ask", f"{_AWAY} ask_other"),
        "saw": (f"{_THERE} ask", f"{_THERE} ask_other"),
        "no_cue": (f"{_QUIETLY_AWAY} ask", f"{_QUIETLY_AWAY} ask_other"),
        "reality": _REALITY,
        NON_MENTAL: (f"{_PHOTOS} ask_old_photo", f"{_PHOTOS} ask_new_photo"),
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
        NON_MENTAL: (
            f"put_together {_OUTDATED} ask_photo",
            "put_together no_photo move photo_after ask_photo",
        ),
    },
}


def false_belief(
    n: int = 32, seed: int = 0, *, wording: str | None = None, order: str | None = None
) -> list[Pair]:
    """A thing is moved while the protagonist is away (clean) or watching (corrupt).

    Args:
        wording: "sees", "kitchen", "past" or "knows"; by default all, in turn.
        order: "plain" mentions the old place first and the new one last, "swapped" the reverse;
            by default both, in turn. One wording in one order gives token-aligned pairs.
    """
    return _generate("false_belief", n, seed, wording, order)


def unexpected_contents(
    n: int = 32, seed: int = 0, *, wording: str | None = None, order: str | None = None
) -> list[Pair]:
    """A container is mislabelled; the protagonist leaves it shut (clean) or looks in (corrupt).

    The wordings are "label", "prank" and "shop". Arguments are those of `false_belief`.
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
    """The control of that name of each pair, such as "photograph", as pairs to patch."""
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
    setting = _setting(meta["task"])
    choices = {"wording": list(setting.wordings), "order": list(ORDERS)}
    if any(meta.get(name) not in known for name, known in choices.items()) or _SLOTS - set(meta):
        return None
    told = {**meta, key: _next(choices[key], meta[key])} if key else meta
    cast = {slot: told[slot] for slots in setting.pools for slot in slots}
    pair = _render(told["task"], cast, told["wording"], told["order"])
    return (pair.controls or {}).get(meta["control"]) if meta.get("control") else pair


def _setting(task: str) -> _Setting:
    return _CONTENTS if task == "unexpected_contents" else _TRANSFER


def _next(names: Sequence[str], name: str) -> str:
    return names[(names.index(name) + 1) % len(names)]


def _generate(task: str, n: int, seed: int, wording: str | None, order: str | None) -> list[Pair]:
    names = list(_setting(task).wordings)
    check_choice("wording", wording, [*names, None])
    check_choice("order", order, [*ORDERS, None])
    chosen, orders = [wording] if wording else names, [order] if order else ORDERS
    return [
        _render(task, cast, chosen[index // len(orders) % len(chosen)], orders[index % len(orders)])
        for index, cast in enumerate(draw_casts(_setting(task).pools, n, seed))
    ]


def _render(task: str, cast: Cast, name: str, order: str) -> Pair:
    setting, scripts = _setting(task), _SCRIPTS[task]

    def told(script: str, name: str = name) -> Telling:
        return tell(script, setting.photograph | setting.wordings[name], order != "plain", cast)

    meta = {"task": task, "wording": name, "order": order, **cast}
    group = name_group(cast, setting.pools)
    sides = {label: (told(clean), told(corrupt)) for label, (clean, corrupt) in scripts.items()}
    sides["paraphrase"] = sides[""][0], told(scripts[""][0], _next(list(setting.wordings), name))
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
