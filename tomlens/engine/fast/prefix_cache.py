"""The unedited pass of prompts, kept between calls by one that tries many edits on them."""

from collections.abc import Collection
from contextvars import ContextVar

from tomlens.engine.fast.block import KEYS
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.fast.unedited import Trunk, Unedited
from tomlens.engine.runners.jobs import Item, Tokens

# A stem is a prompt less its last token. Whoever sets this clears it when the model may change.
Stems = dict[tuple[Tokens, ...], Trunk]
STEMS: ContextVar[Stems | None] = ContextVar("stems", default=None)
MOST_BYTES = 2**30


def recall(parts: Parts, tree: TokenTree, wanted: Collection[tuple[str, int]]) -> Unedited | None:
    """The run of the same items, on a tree of its own, computing only what the stems lack."""
    memory, n_layers = STEMS.get(), len(parts.blocks)
    kept = {(site, layer) for site in (KEYS, "v") for layer in range(n_layers)}
    kept.add(("resid_post", n_layers - 1))
    # An edit from the first token on leaves nothing as it was.
    if memory is None or parts.is_adapted or tree.changes[0] or not kept >= set(wanted):
        return None
    stems, seeded = tuple(dict.fromkeys(item.prompt[:-1] for item in tree.slots)), TokenTree()
    if not all(stems):
        return None
    for stem in stems:
        seeded.add(Item(stem))
    if stems not in memory:
        held = (values for trunk in memory.values() for values in trunk.values.values())
        if sum(values.nbytes for values in held) > MOST_BYTES:
            return None
        memory[stems] = Trunk([], Unedited(parts, seeded, kept).values, len(seeded))
    for item in tree.slots:
        seeded.add(item)
    return Unedited(parts, seeded, wanted, memory[stems])
