"""What of a pass has to be computed: from which token, and from where in the model."""

from collections.abc import Iterator
from dataclasses import dataclass

from tomlens.edits.sites import NEURON, SCORES
from tomlens.engine.fast.block import KEYS
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.runners.jobs import Copy, Item, Pass, Patch

# The points in a block at which a cell can join the batch.
BLOCK_START, AFTER_HEADS, BLOCK_END = range(3)
STAGES = {
    "resid": BLOCK_START,
    "q": BLOCK_START,
    "k": BLOCK_START,
    "v": BLOCK_START,
    "pattern": BLOCK_START,
    SCORES: BLOCK_START,
    "head": AFTER_HEADS,
    "attn": AFTER_HEADS,
    NEURON: AFTER_HEADS,
    "mlp": AFTER_HEADS,
    "resid_post": BLOCK_END,
}
# The unedited values that a cell starts from at each of them.
STARTS_FROM = {BLOCK_START: ["resid"], AFTER_HEADS: ["resid", "head"], BLOCK_END: ["resid_post"]}


@dataclass(frozen=True, eq=False)
class Cell:
    """A pass cut down to its slots from `start` on, and to the model from `entry` on."""

    item: Item
    edits: list[Patch]
    start: int
    entry: tuple[int, int]  # layer, stage

    def needs(self) -> Iterator[tuple[str, int]]:
        """The unedited values that this cell reads, besides keys and values."""
        layer, stage = self.entry
        yield from ((site, layer) for site in STARTS_FROM[stage])
        yield from ((e.site, e.layer) for e in self.edits if isinstance(e.new, Copy))


def plan(run: Pass, tree: TokenTree, n_layers: int) -> Cell:
    """A pass that no edit changes becomes a cell that joins after the last block."""
    item = run.item
    edits = [
        edit.within([item.last]) if past_last_attention(edit, n_layers) else edit
        for edit in run.edits
    ]
    changes = [
        (min(changed), (edit.layer, STAGES[edit.site]))
        for edit in edits
        if (changed := changed_positions(edit, item, tree))
    ]
    start = min((position for position, _ in changes), default=item.last)
    entry = min((point for _, point in changes), default=(n_layers - 1, BLOCK_END))
    # An edit that writes a token's own value back still counts downstream of a real change.
    computed = range(start, len(item.prompt))
    kept = [e.within(computed) for e in edits if (e.layer, STAGES[e.site]) >= entry]
    return Cell(item, [edit for edit in kept if edit.positions], start, entry)


def needs(cells: list[Cell], n_layers: int) -> set[tuple[str, int]]:
    """The unedited values that these cells read."""
    first, stage = min(cell.entry for cell in cells)
    layers = range(first + (stage != BLOCK_START), n_layers)
    attended = {(site, layer) for site in (KEYS, "v") for layer in layers}
    return attended.union(*(cell.needs() for cell in cells))


def past_last_attention(edit: Patch, n_layers: int) -> bool:
    """From here on no token reads another, so only the scored ones matter."""
    return edit.layer == n_layers - 1 and STAGES[edit.site] != BLOCK_START


def last_block_nodes(cells: list[Cell], tree: TokenTree, n_layers: int) -> set[int]:
    """The nodes whose unedited values after the last attention are read."""
    nodes = {n for item in {cell.item for cell in cells} for n in tree.slots[item][item.last :]}
    for edit in (edit for cell in cells for edit in cell.edits):
        if isinstance(edit.new, Copy) and past_last_attention(edit, n_layers):
            nodes.update(tree.slots[edit.new.item][position] for position in edit.new.positions)
    return nodes


def changed_positions(edit: Patch, item: Item, tree: TokenTree) -> list[int]:
    if not isinstance(edit.new, Copy):
        return list(edit.positions)
    target, source = tree.slots[item], tree.slots[edit.new.item]
    links = zip(edit.positions, edit.new.positions, strict=True)
    return [to for to, origin in links if target[to] != source[origin]]
