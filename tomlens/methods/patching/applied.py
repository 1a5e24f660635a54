"""`AppliedEdits`: the edits that `patch(apply=...)` makes, one for each cell of its sweep.

A *cell* is one place of the sweep, such as a head at the last token. The user's function gets it as
a `Cell`, like those of `.top(k)`, and returns any edits. They then act on each pair's clean prompt
as `edits=` would, but as a pass's own edits, so that the pass starts at their layer and token.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from tomlens.edits.base import Edits, Features, GivenEdits, combine
from tomlens.edits.places import resolve_target
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.runners.jobs import PlacedEdits
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError, first_line, naming
from tomlens.results.cells import Cell

Apply = Callable[[Cell], GivenEdits]
# A cell's numbers along the layers, the columns of tokens, and the heads, neurons or features.
Index = tuple[int, int, int]
_EXAMPLE = "such as lambda where: tomlens.scale(where, 2)"


class AppliedEdits:
    """The checked edits of every cell. Creating it calls the user's function, and runs no pass.

    Attributes:
        name: What the first cell's edits do, with a short hash of those of all cells.
        need_activity: The cells of features whose edits change nothing while they are inactive.
    """

    def __init__(
        self,
        experiment: Experiment,
        pairs: Sequence[TokenPair],
        apply: Apply,
        cells: Mapping[Index, Cell],
    ) -> None:
        if not callable(apply):
            raise TomlensError(f"apply must be a function from a cell to edits, {_EXAMPLE}.")
        self._place, self._edits = experiment.binder.placer(pairs), dict[Index, Edits]()
        self.need_activity, digest = set[Index](), hashlib.sha256()
        for index, cell in cells.items():
            given = _call(apply, cell)
            with naming(f"apply, for {cell!r}"):
                edits = self._edits[index] = _checked(given)
                experiment.admit(edits)
                self.at(index, 0)  # which finds the edits' tokens in every pair
            functions = [_code_of(step.value) for step in edits.steps if step.kind == "function"]
            digest.update(repr([edits, *functions]).encode())
            if cell.feature is not None and _only_multiplies(edits, cell):
                self.need_activity.add(index)
        steps = next(iter(self._edits.values())).steps
        kinds = dict.fromkeys(f"{s.kind} ({s.detail})" if s.detail else s.kind for s in steps)
        self.name = f"{' + '.join(kinds)}, {digest.hexdigest()[:8]}"

    def at(self, cell: Index, pair: int) -> tuple[PlacedEdits, ...]:
        """A cell's edits on the clean prompt of the pair with this index."""
        return self._place(self._edits[cell], pair, 0)


def _call(apply: Apply, cell: Cell) -> GivenEdits:
    """Call the user's function. It may have been written for activations, and not for a cell."""
    try:
        with naming(f"apply, for {cell!r}"):
            return apply(cell)
    except (AttributeError, TypeError) as error:
        raise TomlensError(
            f"apply failed for {cell!r} ({first_line(error)}). It must map a cell to edits, "
            f"{_EXAMPLE}. A function of activations goes in tomlens.transform(where, function)."
        ) from error


def _checked(given: GivenEdits) -> Edits:
    edits = combine(given)
    if edits.low_rank:
        raise TomlensError("an adapter changes weights, and not one cell. Pass it as edits=.")
    if not edits.steps:
        raise TomlensError(f"the function returned no edit. Give one that does, {_EXAMPLE}.")
    return edits


def _code_of(function: Any) -> list[object]:
    """What tells two functions of one name apart, as all lambdas are: their code and numbers."""
    if not isinstance(function, FunctionType):
        return []
    code, held = function.__code__, [one.cell_contents for one in function.__closure__ or ()]
    constants = [*code.co_consts, *held, *(function.__defaults__ or ())]
    return [code.co_code, code.co_names, [one for one in constants if isinstance(one, int | float)]]


def _only_multiplies(edits: Edits, cell: Cell) -> bool:
    """Whether the edits do nothing but multiply the cell's own feature, at its own tokens."""
    (own,) = resolve_target(cell, None, None, "everywhere", None).places
    return all(
        step.kind in ("zero", "scale")
        and (step.site, step.layer, step.scope) == (own.site, own.layer, own.scope)
        and isinstance(step.head, Features)
        and (step.head.numbers, id(step.head.dictionary)) == (own.head.numbers, id(cell.dictionary))
        for step in edits.steps
    )
