"""Users' edits, checked against a model and turned into changes at the tokens of its prompts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.edits.base import ONWARD, Edit, Edits, Scope
from tomlens.engine.editing.arithmetic import EditFunction, make_rule, only_units
from tomlens.engine.editing.scopes import locate, needs_spans
from tomlens.engine.model.identity import check_fitted_on
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Placed, Positions, Runner, TokenEdit, Tokens, fit_keys
from tomlens.engine.text.alignment import match_ends
from tomlens.engine.text.tokens import Encoder, Prompt, TokenPair
from tomlens.errors import TomlensError, counted, warn
from tomlens.stories.pair import Pair, check_pairs, locate_part

# A mean of first tokens is kept apart from that of all others: the first is an attention sink.
_FIRST, _LATER = 0, 1


class Binder:
    """Placing edits runs nothing. `prepare` then makes the passes that some of them need."""

    def __init__(self, view: ModelView, encoder: Encoder) -> None:
        self.view, self.encoder = view, encoder
        self._checked: set[Edits] = set()
        # A step keeps its changes, so that prompts that begin alike under it share that work.
        self._changes: dict[tuple[Edit, int | None], TokenEdit] = {}
        # For means and transplants: the prompts and positions that are read, then their values.
        self._sources: dict[Edit, list[tuple[Prompt, Positions]]] = {}
        self._values: dict[Edit, Float[Tensor, "place unit"]] = {}
        self._encoded: dict[tuple[int, Scope], list[tuple[Prompt, Positions]]] = {}
        self._learnt: dict[Edits, dict[Tokens, list[Placed]]] = {}

    def check(self, edits: Edits) -> None:
        if edits in self._checked:
            return
        if edits.low_rank:
            self.view.check_tunable()
        what = "adapter" if edits.low_rank else "steering"
        check_fitted_on(self.view, edits.fitted_on, f"This {what} was")
        for step in edits.steps:
            if step not in self._sources and (step, None) not in self._changes:
                self.view.check_place(step.site, step.layer, step.head)
                if step.kind in ("mean", "transplant"):
                    self._sources[step] = self._source(step)
                else:
                    self._add_change(step, None, make_rule(step, self.view))
        self._checked.add(edits)

    def place(self, pairs: Sequence[TokenPair], edits: Edits) -> list[TokenPair]:
        """The pairs with the edits, after any that they already have."""
        self.check(edits)
        learnt = self._learnt.get(edits, {})
        known = [len(pair.prompts) == 1 and pair.clean.item.prompt in learnt for pair in pairs]
        found = iter(self._find([p for p, k in zip(pairs, known, strict=True) if not k], edits))
        placed = []
        for pair, is_known in zip(pairs, known, strict=True):
            added = [learnt[pair.clean.item.prompt]] if is_known else next(found)
            prompts = [
                replace(
                    prompt, item=replace(prompt.item, changes=_merged([*prompt.item.changes, *new]))
                )
                for prompt, new in zip(pair.prompts, added, strict=True)
            ]
            placed.append(TokenPair(prompts[0], prompts[-1], pair.name))
        return placed

    def learn(self, pairs: Iterable[Pair] | None, edits: Edits) -> None:
        """Note where the edits fall in these pairs, to find their spans again in plain texts."""
        if pairs is None:
            return
        checked, learnt = check_pairs(pairs), self._learnt.setdefault(edits, {})
        for with_answers in (True, False):
            encoded = self.encoder.pairs(checked, with_answers=with_answers)
            for pair, found in zip(encoded, self._find(encoded, edits), strict=True):
                learnt |= zip((prompt.item.prompt for prompt in pair.prompts), found, strict=True)

    def onward(self, edits: Edits) -> tuple[Placed, ...]:
        """What the edits do to the tokens after any prompt."""
        steps = [step for step in edits.steps if step.scope.at in ONWARD]
        return _merged([placed for step in steps for placed in self._placed(step, (), "")])

    def prepare(self, runner: Runner) -> None:
        """Read the values of means and transplants from the model with no edits at all."""
        together = defaultdict(list)
        for step, source in self._sources.items():
            if step not in self._values:
                together[id(source), step.site].append(step)
        for steps in together.values():
            self._read(runner, steps)

    def _find(self, pairs: Sequence[TokenPair], edits: Edits) -> list[list[list[Placed]]]:
        """For each prompt of each pair."""
        scopes = dict.fromkeys(step.scope for step in edits.steps) if pairs else {}
        located = {scope: locate(scope, pairs) for scope in scopes}
        return [
            [
                [
                    placed
                    for step in edits.steps
                    for placed in self._placed(step, located[step.scope][index][side], pair.name)
                ]
                for side in range(len(pair.prompts))
            ]
            for index, pair in enumerate(pairs)
        ]

    def _placed(self, step: Edit, positions: Positions, name: str) -> list[Placed]:
        onward = step.scope.at in ONWARD
        if step.kind == "mean":
            first = [Placed((self._stored(step, _FIRST),), frozenset([0]), False)]
            later = Placed((self._stored(step, _LATER),), frozenset(positions) - {0}, onward)
            return [*first * (0 in positions), later]
        if step.kind != "transplant":
            return [Placed((self._changes[step, None],), frozenset(positions), onward)]

        ((_, source),) = self._sources[step]
        if step.site == "pattern" and (onward or source != positions):
            raise TomlensError(
                f"In {name}: an attention pattern can only be transplanted to the same "
                "positions. Use prompts of one length, or token positions."
            )
        if len(source) == 1:
            return [Placed((self._stored(step, 0),), frozenset(positions), onward)]
        if len(source) != len(positions):
            warn(
                f"A transplant takes {counted(len(source), 'token')} into a place of another "
                "length. They are matched at their ends, and the rest is left out."
            )
        links = match_ends(range(len(source)), positions)
        return [Placed((self._stored(step, n),), frozenset([to]), False) for n, to in links]

    def _stored(self, step: Edit, place: int) -> TokenEdit:
        def rule(values: Float[Tensor, "row unit"]) -> Tensor:
            new = self._values[step][place].to(values)
            return fit_keys(new, values.shape[-1]) if step.site == "pattern" else new

        return self._changes.get((step, place)) or self._add_change(step, place, rule)

    def _add_change(self, step: Edit, place: int | None, rule: EditFunction) -> TokenEdit:
        if step.units is not None:
            rule = only_units(torch.tensor(step.units, device=self.view.device), rule)
        self._changes[step, place] = TokenEdit(step.site, step.layer, step.head, rule)
        return self._changes[step, place]

    def _source(self, step: Edit) -> list[tuple[Prompt, Positions]]:
        """Steps made by one call share their value, and so one encoding and one reading of it."""
        key = id(step.value), step.scope
        if key in self._encoded:
            return self._encoded[key]
        try:
            if step.kind == "transplant":
                source = [self._transplant_source(*step.value)]
            else:
                pairs = self.encoder.items(step.value)
                located = zip(pairs, locate(step.scope, pairs), strict=True)
                source = [both for p, at in located for both in zip(p.prompts, at, strict=True)]
        except TomlensError as error:
            what = "transplant's source" if step.kind == "transplant" else "mean's reference"
            raise TomlensError(f"The {what}: {error}") from None
        return self._encoded.setdefault(key, source)

    def _transplant_source(self, text: str, scope: Scope) -> tuple[Prompt, Positions]:
        if needs_spans(scope):
            part = locate_part("source_at", scope.at, text, "source")
            prompt = self.encoder.prompt(text, {"source_at": part})
            return prompt, prompt.spans["source_at"]
        lone = self.encoder.lone(text, "its text")
        return lone.clean, locate(scope, [lone])[0][0]

    def _read(self, runner: Runner, steps: list[Edit]) -> None:
        source, layers = self._sources[steps[0]], sorted({step.layer for step in steps})
        sums: dict[int, Tensor] = {}
        counts = [0, 0]

        def receive(index: int, values: Float[Tensor, "layer pos *site"]) -> None:
            positions = list(source[index][1])
            if steps[0].kind == "transplant":
                sums[0] = values[:, positions]
                return
            parts = {_FIRST: [0], _LATER: [position for position in positions if position]}
            for place, members in parts.items():
                sums[place] = values[:, members].float().sum(1) + sums.get(place, 0)
                counts[place] += len(members)

        runner.read([prompt.item for prompt, _ in source], steps[0].site, layers, receive)
        if steps[0].kind == "transplant":
            read = sums[0]
        else:
            read = torch.stack([sums[place] / max(1, counts[place]) for place in sums], dim=1)
        for step in steps:
            values = read[layers.index(step.layer)]
            self._values[step] = values if step.head is None else values[:, step.head]


def _merged(placed: list[Placed]) -> tuple[Placed, ...]:
    """Neighbours at the same tokens become one, so that a token's changes are quick to list."""
    merged: list[Placed] = []
    for one in placed:
        if merged and merged[-1][1:] == one[1:]:
            one = one._replace(changes=merged.pop().changes + one.changes)
        merged.append(one)
    return tuple(merged)
