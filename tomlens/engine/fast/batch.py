"""The fast runner's batch, which computes many patched forward passes at once.

The prompts have already run once with no patches: that is the *unedited run* (`unedited.py`). It
has one row of values for each *node*, a token in the prefix tree of all prompts (`tree.py`).

A patch changes nothing before its first token or below its layer. So only the rest of a patched
pass is computed again, and that rest is a *rerun* (`reruns.py`). Its `entry` is the layer, and the
stage within the block, at which it starts.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.editing.schedule import Schedule
from tomlens.engine.fast.attention import Attention, Group, Heads, attend
from tomlens.engine.fast.block import KEYS, attention_hooks, from_heads, project
from tomlens.engine.fast.device import is_gpu
from tomlens.engine.fast.parts import Block, LinearHook, Parts, plain_linear
from tomlens.engine.fast.reruns import AFTER_HEADS, BLOCK_END, BLOCK_START, STAGES, Rerun
from tomlens.engine.fast.tiles import Span, Text, Tiles
from tomlens.engine.fast.unedited import UneditedRun
from tomlens.engine.fast.writes import Writes
from tomlens.engine.model.view import SiteLayer
from tomlens.engine.runners.jobs import Item, Patch, Positions, Values, edits_at


class Batch:
    """The forward pass of many reruns at once, with one row for each token that they compute.

    The batch grows on its way through the model: each rerun joins at its `entry`, with the unedited
    values of its tokens. Reruns are sorted by entry, so those that have joined are always the first
    rows. After the last attention no token reads another, so only the scored rows go on: those of
    the last prompt token and of the answers.

    The batch is also the hook (a `SiteHook`) that is called at each site of a block. It applies the
    user's `edits=`, which the items carry as token edits, then each pass's own edits, and then the
    patches.
    """

    def __init__(self, parts: Parts, unedited: UneditedRun, reruns: Sequence[Rerun]) -> None:
        self.parts, self.unedited = parts, unedited
        self.indices = parts.view.indices
        self.reruns = sorted(reruns, key=lambda rerun: rerun.entry)
        self.entries = [rerun.entry for rerun in self.reruns]

        nodes_of = unedited.tree.nodes_of
        own = [nodes_of[rerun.item][rerun.start :] for rerun in self.reruns]
        n_scored = [len(nodes_of[rerun.item]) - rerun.item.last for rerun in self.reruns]
        self.nodes = self.indices([node for nodes in own for node in nodes])
        # Where each rerun's rows begin: among all rows, and among the scored rows, which are the
        # only ones left after the last attention.
        self.offsets = [0, *accumulate(map(len, own))]
        self.scored_offsets = [0, *accumulate(n_scored)]
        ends = zip(self.offsets[1:], n_scored, strict=True)
        scored = [row for end, n in ends for row in range(end - n, end)]
        self.scored = self.indices(scored)
        self.writes = Writes(self._placed_patches(), unedited.tree, self.indices)
        self._recorded: dict[SiteLayer, Tensor | None] = {}
        token_edits = [unedited.tree.token_edits[node] for nodes in own for node in nodes]
        self.schedule = Schedule(token_edits, self.indices)
        self.scored_schedule = Schedule((token_edits[row] for row in scored), self.indices)
        self.own_schedule = self.scored_own_schedule = Schedule(())
        if any(rerun.edits for rerun in self.reruns):
            positions = unedited.tree.positions
            of_passes = [
                edits_at(rerun.edits, positions[node], len(rerun.item.prompt))
                for rerun, nodes in zip(self.reruns, own, strict=True)
                for node in nodes
            ]
            self.own_schedule = Schedule(of_passes, self.indices)
            self.scored_own_schedule = Schedule((of_passes[row] for row in scored), self.indices)

    def run(self) -> Float[Tensor, "place d_model"]:
        """Run to the end, and return the normed final states of the scored rows.

        They are in the order of `reruns`, and `scored_offsets` says where each rerun's begin.
        """
        resid = self._forward(len(self.parts.blocks) - 1)
        assert resid is not None, "every rerun has joined by the end of the last block"
        return self.parts.final_norm(resid)

    def record(
        self, keys: Sequence[SiteLayer], positions: Positions
    ) -> dict[Rerun, dict[SiteLayer, Values]]:
        """Return each rerun's values at these hook points and prompt positions.

        Where a rerun computes nothing, the values are those of the unedited run.
        """
        self._recorded = dict.fromkeys(keys)
        self._forward(max(layer for _, layer in keys))
        found: dict[Rerun, dict[SiteLayer, Values]] = {}
        for index, rerun in enumerate(self.reruns):
            nodes = self.unedited.tree.nodes_of[rerun.item]
            chosen, found[rerun] = [nodes[p] for p in positions], {}
            for key, rows in self._recorded.items():
                values = found[rerun][key] = self.unedited.values[key][chosen]
                start, offset = self.first_row(index, key)
                if rows is not None and offset < len(rows):
                    computed = [n for n, position in enumerate(positions) if position >= start]
                    values[computed] = rows[[offset + positions[n] - start for n in computed]]
        return found

    def first_row(self, index: int, key: SiteLayer) -> tuple[int, int]:
        """Return the first position that a rerun computes at a hook point, and its row there."""
        if self._only_scored(*key):
            return self.reruns[index].item.last, self.scored_offsets[index]
        return self.reruns[index].start, self.offsets[index]

    def _forward(self, last_layer: int) -> Tensor | None:
        """Return the residual stream after `last_layer`, or None if no rerun has joined by then."""
        parts, values = self.parts, self.unedited.values
        positions = self.indices(self.unedited.tree.positions)
        rotation = parts.rotation(positions[self.nodes])
        attention = self._attention(positions)

        linear: LinearHook = plain_linear
        scored_linear = linear
        if baselines := self.unedited.baselines:
            linear, scored_linear = map(baselines.subtract, (self.nodes, self.nodes[self.scored]))
        resid = z = None
        for layer in range(self.entries[0][0], last_layer + 1):
            resid = None if resid is None else resid.to(parts.blocks[layer].device)
            resid = self._join(resid, "resid", layer, BLOCK_START)
            if resid is not None:
                running = bisect_right(self.entries, (layer, BLOCK_START))
                resid = self("resid", layer, resid)
                qkv = project(parts, layer, resid, rotation, self, linear)
                shared = values[KEYS, layer], values["v", layer]
                z = attention(parts.blocks[layer], qkv, shared, attention_hooks(self, layer))
                if layer == len(parts.blocks) - 1:
                    scored = self.scored[: self.scored_offsets[running]]
                    resid, z = resid[scored], z[scored]
            resid = self._join(resid, "resid", layer, AFTER_HEADS)
            z = self._join(z, "head", layer, AFTER_HEADS)
            if resid is not None and z is not None:
                is_last = layer == len(parts.blocks) - 1
                resid = from_heads(
                    parts, layer, resid, z, self, scored_linear if is_last else linear
                )
            resid = self._join(resid, "resid_post", layer, BLOCK_END)
            if resid is not None:
                resid = self("resid_post", layer, resid)
        return resid

    def wants(self, site: str, layer: int) -> bool:
        is_edited = self.schedule.wants(site, layer) or self.own_schedule.wants(site, layer)
        return is_edited or (site, layer) in self.writes

    def __call__(self, site: str, layer: int, values: Tensor) -> Tensor:
        if self.schedule.wants(site, layer):
            self._apply_token_edits(site, layer, values)
        if self.own_schedule.wants(site, layer):
            only_scored = self._only_scored(site, layer)
            (self.scored_own_schedule if only_scored else self.own_schedule)(site, layer, values)
        if (site, layer) in self.writes:
            self.writes.apply((site, layer), values, self.unedited.values)
        if (site, layer) in self._recorded:
            self._recorded[site, layer] = values.clone()
        return values

    def _only_scored(self, site: str, layer: int) -> bool:
        """Whether this hook point lies after the last attention, where only scored rows remain."""
        return (layer, STAGES[site]) > (len(self.parts.blocks) - 1, BLOCK_START)

    def _apply_token_edits(self, site: str, layer: int, values: Tensor) -> None:
        """Apply the items' own edits, except to reruns that join with this site's values.

        Those values come from the unedited run, which has applied the edits already.
        """
        point = layer, STAGES[site]
        is_joined = site in ("resid", "head", "resid_post")
        count = (bisect_left if is_joined else bisect_right)(self.entries, point)
        if self._only_scored(site, layer):
            self.scored_schedule(site, layer, values, self.scored_offsets[count])
        else:
            self.schedule(site, layer, values, self.offsets[count])

    def _join(self, rows: Tensor | None, site: str, layer: int, stage: int) -> Tensor | None:
        """Append the unedited values of the reruns that enter at this layer and stage."""
        first = self.offsets[bisect_left(self.entries, (layer, stage))]
        end = self.offsets[bisect_right(self.entries, (layer, stage))]
        if first == end:
            return rows
        joining = self.unedited.values[site, layer][self.nodes[first:end]]
        return joining if rows is None else torch.cat([rows, joining])

    def _attention(self, positions: Tensor) -> Attention:
        """Return the attention of the reruns that have joined, in the form for the device."""
        tree = self.unedited.tree
        attending = self.reruns[
            : bisect_right(self.entries, (len(self.parts.blocks) - 1, BLOCK_START))
        ]
        if attending and is_gpu(self.parts.view):
            texts: dict[Hashable, Text] = {}
            for item in dict.fromkeys(rerun.item for rerun in attending):
                path = tree.nodes_of[item]
                texts[item] = Text(path, [tree.positions[node] for node in path], _branches(item))
            spans = [Span(r.item, r.start, len(tree.nodes_of[r.item])) for r in attending]
            return Tiles(texts, spans, len(tree)).attend

        # On a CPU, the reruns that compute the same tokens of one text attend in one call.
        members: dict[tuple[Item, int], list[int]] = defaultdict(list)
        for index, rerun in enumerate(attending):
            members[rerun.item, rerun.start].append(self.offsets[index])
        groups = []
        for (item, start), firsts in members.items():
            nodes = self.indices(tree.nodes_of[item])
            rows = self.indices(np.add.outer(firsts, np.arange(len(nodes) - start)))
            group = Group(rows, nodes[:start], positions[nodes], self.indices(_branches(item)))
            groups.append((group, firsts))

        def by_group(block: Block, qkv: Any, shared: Any, hooks: Any) -> Heads:
            counts = ((group, bisect_left(firsts, len(qkv[0]))) for group, firsts in groups)
            return attend(block, qkv, shared, [(group, n) for group, n in counts if n], hooks)

        return by_group

    def _placed_patches(self) -> Iterator[tuple[Patch, list[int]]]:
        """Yield each patch of each rerun, with the rows that it writes."""
        for index, rerun in enumerate(self.reruns):
            for patch in rerun.patches:
                if self._only_scored(patch.site, patch.layer):
                    yield patch, [self.scored_offsets[index]]
                else:
                    yield patch, [self.offsets[index] + p - rerun.start for p in patch.positions]


def _branches(item: Item) -> list[int]:
    """Return for each node of an item 0 in the prompt, and otherwise the number of its answer."""
    answers = enumerate(item.answers, start=1)
    return [0] * len(item.prompt) + [branch for branch, answer in answers for _ in answer[1:]]
