"""Many cells run as one batch of rows, each joining at its own layer."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.editing.schedule import Schedule
from tomlens.engine.fast.attention import Group, attend
from tomlens.engine.fast.block import KEYS, attention_taps, from_heads, project
from tomlens.engine.fast.cells import (
    AFTER_HEADS,
    BLOCK_END,
    BLOCK_START,
    STAGES,
    Cell,
    past_last_attention,
)
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.unedited import Unedited
from tomlens.engine.runners.jobs import Copy, Hide, Item, Positions, Values, fit_keys

Key = tuple[str, int]  # site, layer


@dataclass
class _Writes:
    """All edits of one site and layer, gathered so that copies take one indexing call."""

    whole: list[tuple[int, int]] = field(default_factory=list)  # row, source node
    per_head: list[tuple[int, int, int]] = field(default_factory=list)  # row, source node, head
    given: list[tuple[list[int], int | None, Hide | Values | float]] = field(default_factory=list)


class Batch:
    """Cells are laid out in order of entry, so the rows that run are always the first ones."""

    def __init__(self, parts: Parts, unedited: Unedited, cells: Sequence[Cell]) -> None:
        self.parts, self.unedited = parts, unedited
        self.indices = parts.view.indices
        self.cells = sorted(cells, key=lambda cell: cell.entry)
        self.entries = [cell.entry for cell in self.cells]

        slots = [unedited.tree.slots[cell.item] for cell in self.cells]
        own = [nodes[cell.start :] for nodes, cell in zip(slots, self.cells, strict=True)]
        n_scored = [len(nodes) - c.item.last for nodes, c in zip(slots, self.cells, strict=True)]
        self.nodes = self.indices([node for nodes in own for node in nodes])
        # Where each cell's rows begin: among all rows, and once only scored rows are left.
        self.offsets = [0, *accumulate(map(len, own))]
        self.scored_offsets = [0, *accumulate(n_scored)]
        ends = zip(self.offsets[1:], n_scored, strict=True)
        self.scored = self.indices([row for end, n in ends for row in range(end - n, end)])
        self.writes = self._gather_writes()
        self._recorded: dict[Key, Tensor | None] = {}
        changes = [unedited.tree.changes[node] for nodes in own for node in nodes]
        self.changes = Schedule(changes)
        self.scored_changes = Schedule(changes[row] for row in self.scored.tolist())

    def run(self) -> dict[Cell, Float[Tensor, "place d_model"]]:
        """The final normed residual of each cell at its scored places."""
        resid = self._forward(len(self.parts.blocks) - 1)
        assert resid is not None, "every cell has joined by the end of the last block"
        normed = self.parts.final_norm(resid).tensor_split(self.scored_offsets[1:-1])
        return dict(zip(self.cells, normed, strict=True))

    def record(self, keys: Sequence[Key], positions: Positions) -> dict[Cell, dict[Key, Values]]:
        """Each cell's values at these positions: the unedited ones, where it computes none."""
        self._recorded = dict.fromkeys(keys)
        self._forward(max(layer for _, layer in keys))
        found: dict[Cell, dict[Key, Values]] = {}
        for index, cell in enumerate(self.cells):
            slots = self.unedited.tree.slots[cell.item]
            found[cell] = {}
            for key, rows in self._recorded.items():
                values = found[cell][key] = self.unedited.values[key][[slots[p] for p in positions]]
                start, offset = self.first_row(index, key)
                if rows is not None and offset < len(rows):
                    computed = [n for n, position in enumerate(positions) if position >= start]
                    values[computed] = rows[[offset + positions[n] - start for n in computed]]
        return found

    def first_row(self, index: int, key: Key) -> tuple[int, int]:
        """The first position that a cell computes at a site, and its row there."""
        if self._only_scored(*key):
            return self.cells[index].item.last, self.scored_offsets[index]
        return self.cells[index].start, self.offsets[index]

    def _forward(self, last_layer: int) -> Tensor | None:
        parts, values = self.parts, self.unedited.values
        positions = self.indices(self.unedited.tree.positions)
        rotation = parts.rotation(positions[self.nodes])
        groups = self._groups(positions)

        resid = z = None
        for layer in range(self.entries[0][0], last_layer + 1):
            resid = None if resid is None else parts.blocks[layer].receive(resid)
            resid = self._join(resid, "resid", layer, BLOCK_START)
            if resid is not None:
                running = bisect_right(self.entries, (layer, BLOCK_START))
                counts = [(group, bisect_left(members, running)) for group, members in groups]
                active = [(group, count) for group, count in counts if count]
                resid = self("resid", layer, resid)
                qkv = project(parts, layer, resid, rotation, self)
                shared = values[KEYS, layer], values["v", layer]
                z = attend(parts.blocks[layer], qkv, shared, active, attention_taps(self, layer))
                if layer == len(parts.blocks) - 1:
                    scored = self.scored[: self.scored_offsets[running]]
                    resid, z = resid[scored], z[scored]
            resid = self._join(resid, "resid", layer, AFTER_HEADS)
            z = self._join(z, "head", layer, AFTER_HEADS)
            if resid is not None and z is not None:
                resid = from_heads(parts, layer, resid, z, self)
            resid = self._join(resid, "resid_post", layer, BLOCK_END)
            if resid is not None:
                resid = self("resid_post", layer, resid)
        return resid

    def wants(self, site: str, layer: int) -> bool:
        return (site, layer) in self.writes or self.changes.wants(site, layer)

    def __call__(self, site: str, layer: int, values: Tensor) -> Tensor:
        if self.changes.wants(site, layer):
            self._change(site, layer, values)
        if (site, layer) in self.writes:
            self._write(site, layer, values)
        if (site, layer) in self._recorded:
            self._recorded[site, layer] = values.clone()
        return values

    def _write(self, site: str, layer: int, values: Tensor) -> None:
        writes = self.writes[site, layer]

        def fitted(new: Tensor) -> Tensor:
            return (fit_keys(new, values.shape[-1]) if site == "pattern" else new).to(values)

        if writes.whole:
            rows, nodes = self.indices(writes.whole).T
            values[rows] = fitted(self.unedited.values[site, layer][nodes])
        if writes.per_head:
            rows, nodes, heads = self.indices(writes.per_head).T
            values[rows, heads] = fitted(self.unedited.values[site, layer][nodes, heads])
        for given_rows, head, new in writes.given:
            if isinstance(new, Hide):
                values[self.indices(given_rows)[:, None], :, self.indices(new.keys)] = -torch.inf
                continue
            part = slice(None) if head is None else head
            values[given_rows, part] = fitted(new[:, part]) if isinstance(new, Tensor) else new

    def _only_scored(self, site: str, layer: int) -> bool:
        return (layer, STAGES[site]) > (len(self.parts.blocks) - 1, BLOCK_START)

    def _change(self, site: str, layer: int, values: Tensor) -> None:
        """The items' own changes. Cells that have just joined with this site already have them."""
        point = layer, STAGES[site]
        is_joined = site in ("resid", "head", "resid_post")
        cells = (bisect_left if is_joined else bisect_right)(self.entries, point)
        if self._only_scored(site, layer):
            self.scored_changes(site, layer, values, self.scored_offsets[cells])
        else:
            self.changes(site, layer, values, self.offsets[cells])

    def _join(self, rows: Tensor | None, site: str, layer: int, stage: int) -> Tensor | None:
        """Append the unedited values of the cells that enter here."""
        first = self.offsets[bisect_left(self.entries, (layer, stage))]
        end = self.offsets[bisect_right(self.entries, (layer, stage))]
        if first == end:
            return rows
        joining = self.unedited.values[site, layer][self.nodes[first:end]]
        return joining if rows is None else torch.cat([rows, joining])

    def _groups(self, positions: Tensor) -> list[tuple[Group, list[int]]]:
        """Each attention group, with the indices of its cells."""
        members: dict[tuple[Item, int], list[int]] = defaultdict(list)
        for index, cell in enumerate(self.cells):
            if cell.entry <= (len(self.parts.blocks) - 1, BLOCK_START):
                members[cell.item, cell.start].append(index)
        groups = []
        for (item, start), cells in members.items():
            slots = self.indices(self.unedited.tree.slots[item])
            rows = self.indices([range(self.offsets[i], self.offsets[i + 1]) for i in cells])
            branches = [0] * len(item.prompt)
            for branch, answer in enumerate(item.answers, start=1):
                branches += [branch] * (len(answer) - 1)
            group = Group(rows, slots[:start], positions[slots], self.indices(branches))
            groups.append((group, cells))
        return groups

    def _gather_writes(self) -> dict[tuple[str, int], _Writes]:
        gathered: dict[tuple[str, int], _Writes] = defaultdict(_Writes)
        for index, cell in enumerate(self.cells):
            for edit in cell.edits:
                if past_last_attention(edit, len(self.parts.blocks)):
                    rows = [self.scored_offsets[index]]
                else:
                    rows = [self.offsets[index] + p - cell.start for p in edit.positions]
                writes = gathered[edit.site, edit.layer]
                if not isinstance(edit.new, Copy):
                    writes.given.append((rows, edit.head, edit.new))
                    continue
                source = self.unedited.tree.slots[edit.new.item]
                links = zip(rows, (source[p] for p in edit.new.positions), strict=True)
                if edit.head is None:
                    writes.whole.extend(links)
                else:
                    writes.per_head.extend((row, node, edit.head) for row, node in links)
        return gathered
