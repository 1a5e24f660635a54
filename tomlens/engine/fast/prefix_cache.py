"""Cache each prompt's keys and values, so that a new edit recomputes only the last token."""

from collections.abc import Collection

from tomlens.engine.fast.block import KEYS
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.fast.unedited import Trunk, Unedited
from tomlens.engine.runners.jobs import Item, Tokens

# The keys and values of prompts less their last token. Its owner clears it if the model may change.
PrefixCache = dict[tuple[Tokens, ...], Trunk]
MAX_BYTES = 2**30


def run_from_cache(
    cache: PrefixCache | None, parts: Parts, tree: TokenTree, wanted: Collection[tuple[str, int]]
) -> Unedited | None:
    """The unedited run of the tree's items, computing only what the cache lacks.

    It is None where there is no cache, or where the cache cannot serve these items.
    """
    n_layers = len(parts.blocks)
    kept = {(site, layer) for site in (KEYS, "v") for layer in range(n_layers)}
    kept.add(("resid_post", n_layers - 1))
    # An edit from the first token on leaves nothing as it was.
    if cache is None or parts.is_adapted or tree.changes[0] or not kept >= set(wanted):
        return None
    prefixes, seeded = tuple(dict.fromkeys(item.prompt[:-1] for item in tree.slots)), TokenTree()
    if not all(prefixes):
        return None
    for prefix in prefixes:
        seeded.add(Item(prefix))
    if prefixes not in cache:
        held = (values for trunk in cache.values() for values in trunk.values.values())
        if sum(values.nbytes for values in held) > MAX_BYTES:
            return None
        cache[prefixes] = Trunk([], Unedited(parts, seeded, kept).values, len(seeded))
    for item in tree.slots:
        seeded.add(item)
    return Unedited(parts, seeded, wanted, cache[prefixes])
