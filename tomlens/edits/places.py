"""Turns the arguments `where`, `site` and `at` of an edit such as `ablate` into a list of `Place`s.

`where` holds layers, `(layer, head)` tuples, or *cells*: the entries of a result's `.top(k)`, which
remember the site and the tokens at which they were found. A *site* is a kind of activation, such as
"head" or "mlp". `at` names the tokens to edit, and becomes a `Scope`. Two of its values appear
below: "last" is the last token of the prompt, and "reply" is that token and all that follow it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tomlens.edits.base import Scope, resolve_scope
from tomlens.edits.sites import HOOKS, PER_HEAD
from tomlens.errors import TomlensError, check_choice, is_whole_number
from tomlens.results.cells import Cell

Where = int | tuple[int, int] | Cell | Iterable[int] | Iterable[tuple[int, int]] | Iterable[Cell]
At = str | int | Iterable[int] | None


class Place(NamedTuple):
    """Where one edit acts: a site of one layer, perhaps one of its heads, and some tokens."""

    site: str
    layer: int
    head: int | None
    scope: Scope


def resolve_places(where: Where, site: str | None, at: At, default: str) -> list[Place]:
    """Check the arguments `where`, `site` and `at` of an edit, and return its distinct places.

    Without `at`, a cell keeps its own positions, and anything else gets the scope `default`.
    """
    check_choice("site", site, [*HOOKS, None])
    scope = None if at is None else resolve_scope(at)
    is_head = (site or "head") in PER_HEAD and isinstance(where, tuple) and _is_head(where)
    is_one = is_head or isinstance(where, str | Cell) or not isinstance(where, Iterable)
    given: list[Any] = [where] if is_one else list(where)  # type: ignore[arg-type]
    if not given:
        raise TomlensError("There is nothing to edit. Give .top(k), or a list of (layer, head).")
    return list(dict.fromkeys(_place(one, site, scope, default) for one in given))


def _place(one: Any, site: str | None, scope: Scope | None, default: str) -> Place:
    """The place for one entry of `where`. A given `site` or `scope` overrides a cell's own."""
    if isinstance(one, Cell):
        if one.site not in HOOKS:
            raise TomlensError(f"{one!r} is not a head of the model. Use probes.steering.")
        own = Scope(one.at, one.position, one.columns, one.linked)
        if "last" in (one.at, one.position):
            # Edits that add a vector default to "reply", and so go on after the last token.
            own = Scope("reply" if default == "reply" else "last")
        site, scope = site or one.site, scope or own
        one = one.layer if one.head is None or site not in PER_HEAD else (one.layer, one.head)
    site, scope = site or "head", scope or Scope(default)
    if site in PER_HEAD and _is_head(one):
        return Place(site, int(one[0]), int(one[1]), scope)
    if site not in PER_HEAD and is_whole_number(one):
        return Place(site, int(one), None, scope)
    wanted = (
        "a head. Give .top(k) or a list of (layer, head); for whole layers, name a site such as "
        "site='mlp'"
        if site in PER_HEAD
        else f"a layer. Site {site!r} has no heads: give a list of layers"
    )
    raise TomlensError(f"{one!r} is not {wanted}.")


def _is_head(one: Any) -> bool:
    """Whether this looks like `(layer, head)`."""
    is_listed = hasattr(one, "__len__") and not isinstance(one, str | dict | set)
    return is_listed and len(one) == 2 and all(map(is_whole_number, one))
