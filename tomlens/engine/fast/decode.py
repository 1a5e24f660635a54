"""Text generation on the fast engine: a batch of prompts with a KV cache.

`FastRunner.generate` calls `decode` for each batch. The prompts first run together as a prefix tree
(`tree.py`, `unedited.py`), so that shared beginnings are computed once, and that run fills the
cache. Each step then computes one new token for each text.

An `Item` is a tokenized prompt with the user's edits, such as steering vectors. A `Schedule`
applies those edits that go on acting after the prompt. `Parts` holds the model's layers, and
`Continuations` picks and stores the new tokens.
"""

from collections.abc import Sequence
from itertools import compress

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tomlens.engine.editing.schedule import Schedule
from tomlens.engine.fast.attention import Heads, softmax
from tomlens.engine.fast.block import KEYS, Resid, from_heads, keys_and_values, project
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.prefix_cache import PrefixCache, run_from_cache
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.fast.unedited import UneditedRun
from tomlens.engine.model.output_head import soft_capped
from tomlens.engine.model.view import SiteLayer
from tomlens.engine.runners.jobs import Item, Progress, Tokens
from tomlens.engine.runners.sampling import Continuations

# The KV cache. A token's place in it is its position, so no padding lies before or inside a text.
Cache = dict[SiteLayer, Float[Tensor, "text kv_head key d_head"]]
# How far each key lies before its text's newest token. It is negative for places not yet filled.
Distance = Int[Tensor, "text key"]


def decode(
    parts: Parts,
    items: Sequence[Item],
    indices: list[int],
    continuations: Continuations,
    progress: Progress,
    prefix_cache: PrefixCache | None,
) -> None:
    """Extend the continuations of the items at these indices to their ends, as one batch.

    A text leaves the batch when it ends. Progress is counted in finished texts.
    """
    chosen = [items[index] for index in indices]
    cache, resid = _prefill(parts, chosen, continuations.max_new_tokens, prefix_cache)
    schedule = None
    while True:
        going = continuations.extend(indices, parts.logits(parts.final_norm(resid), None))
        progress(going.count(False))
        if not any(going):
            return
        if not all(going):
            kept = parts.view.indices(list(compress(range(len(going)), going)))
            for key in cache:
                cache[key] = cache[key][kept]
            indices, schedule = list(compress(indices, going)), None
        onward = (items[i].token_edits_at(items[i].last + 1) for i in indices)
        schedule = schedule or Schedule(onward, parts.view.indices)
        texts = [items[i].prompt + tuple(continuations.tokens[i]) for i in indices]
        resid = _step(parts, texts, cache, schedule)


def _prefill(
    parts: Parts, items: Sequence[Item], room: int, prefix_cache: PrefixCache | None
) -> tuple[Cache, Resid]:
    """Run the prompts as one tree, and return their KV cache and their last tokens' final states.

    The cache has places for `room` new tokens.
    """
    tree, n_layers = TokenTree(items), len(parts.blocks)
    keys, final = keys_and_values(range(n_layers)), ("resid_post", n_layers - 1)
    wanted = {*keys, final}
    unedited = run_from_cache(prefix_cache, parts, tree, wanted) or UneditedRun(parts, tree, wanted)
    values, paths = unedited.values, [unedited.tree.nodes_of[item] for item in items]
    width = max(map(len, paths)) + room - 1
    nodes = parts.view.indices([path + path[-1:] * (width - len(path)) for path in paths])
    cache = {key: values.pop(key)[nodes].transpose(1, 2).contiguous() for key in keys}
    return cache, values[final][nodes[:, -1]]


def _step(parts: Parts, texts: Sequence[Tokens], cache: Cache, schedule: Schedule) -> Resid:
    """Run each text's newest token through the model, and add its keys and values to the cache."""
    positions = parts.view.indices([len(text) - 1 for text in texts])
    rotation, rows = parts.rotation(positions), parts.view.indices(range(len(texts)))
    distance = positions[:, None] - parts.view.indices(range(max(map(len, texts))))
    resid = parts.view.embed(texts)[rows, positions]
    for layer in range(len(parts.blocks)):
        resid = resid.to(parts.blocks[layer].device)
        q, k, v = project(parts, layer, schedule("resid", layer, resid), rotation, schedule)
        cache[KEYS, layer][rows, :, positions] = k
        cache["v", layer][rows, :, positions] = v
        z = _attend(parts, layer, q, cache, distance, schedule)
        resid = schedule("resid_post", layer, from_heads(parts, layer, resid, z, schedule))
    return resid


def _attend(
    parts: Parts, layer: int, q: Heads, cache: Cache, distance: Distance, schedule: Schedule
) -> Heads:
    """Return the heads' outputs for each text's newest token, which attends to the cache."""
    block = parts.blocks[layer]
    keys, values = (cache[site, layer][:, :, : distance.shape[1]] for site in (KEYS, "v"))
    scores = q.unflatten(1, (keys.shape[1], -1)) @ keys.mT
    hidden = distance < 0 if block.window is None else (distance < 0) | (distance >= block.window)
    scores = soft_capped(scores * block.scale, block.soft_cap)
    scores.masked_fill_(hidden[:, None, None].to(q.device), -torch.inf)
    weights = softmax(block, scores, (keys.shape[1], -1)).to(q.dtype)
    weights = schedule("pattern", layer, weights.flatten(1, 2)).view_as(weights)
    return (weights @ values).flatten(1, 2)
