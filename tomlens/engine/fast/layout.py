"""Finds out how a model's blocks are put together, by watching one short pass of it.

The fast engine calls a model's own norms, projections and MLPs, which TransformerLens names alike
in every architecture. What lies between them has no name: which layers rotate their queries and
keys, and how; which have a sliding window; whether the logits are scaled. This module tries the
few ways that there are, and keeps those that give the model's own numbers. So the engine needs no
list of architectures. `run/runner_choice.py` then checks the whole against the reference runner.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.editing.schedule import Schedule
from tomlens.engine.fast.attention import pattern
from tomlens.engine.fast.block import project
from tomlens.engine.fast.parts import BlockLayout, ModelLayout, Parts, Rope, plain_linear
from tomlens.engine.model.hook_check import sample_tokens
from tomlens.engine.model.view import Model, ModelView, SiteLayer, hooks_at
from tomlens.private_names import submodule

# The length of the pass, and of the sliding windows while it runs.
LENGTH, WINDOW = 6, 3
# The ways to rotate, the most common first.
_ROPES = (
    Rope("as given"),
    None,
    Rope("doubled"),
    Rope("every other", is_interleaved=True),
    Rope("as given", is_interleaved=True),
)
# Settings from whose length on a model may attend or rotate in another way.
_LENGTH_SETTING = re.compile(r"(^|attention_)(window|chunk)_size$|^floor_scale$")
# For each model: the state that it was watched in, and its layout.
_FOUND: WeakKeyDictionary[Model, tuple[object, ModelLayout]] = WeakKeyDictionary()


def find_layout(view: ModelView) -> ModelLayout:
    """Return the model's layout. It is found once, and again only if `layout_state` changes."""
    if not view.is_bridge:  # a HookedTransformer's config says it all
        return ModelLayout([BlockLayout(Rope("as given"), True, False)] * view.n_layers)
    state = layout_state(view)
    if view.model not in _FOUND or _FOUND[view.model][0] != state:
        with view.inference(), view.widened(), narrow_windows(view):
            layout = _watch(view)
        _FOUND[view.model] = state, layout._replace(max_tokens=_max_tokens(view, layout))
    return _FOUND[view.model][1]


def layout_state(view: ModelView) -> object:
    """What a layout depends on. A layer whose queries or keys are all zero hides how it rotates."""
    blocks = view.model.blocks if view.is_bridge else ()
    linears = (submodule(block.attn, name) for block in blocks for name in "qk")
    weights = (w for one in linears if one for w in one.parameters() if w.ndim == 2)
    are_set = [weight.is_meta or bool(weight[::7, ::7].any()) for weight in weights]
    return tuple(map(id, view.modules)), view.is_processed, are_set


def _watch(view: ModelView) -> ModelLayout:
    seen: dict[SiteLayer, Tensor] = {}

    def keep(key: SiteLayer, activation: Tensor) -> None:
        seen[key] = view.by_position(key[0], activation, 1)[0].clone()

    layers, last = range(view.n_layers), ("resid_post", view.n_layers - 1)
    keys = [last, *((site, layer) for site in ("resid", "pattern") for layer in layers)]
    with view.hooked(hooks_at(keys, keep)):
        logits = view.run(view.indices([sample_tokens(view, LENGTH)]))[0]

    parts = Parts(view, ModelLayout([BlockLayout(None, False, True)] * view.n_layers))
    blocks = [_fit_block(parts, n, seen["resid", n], seen["pattern", n]) for n in layers]
    ours = parts.logits(parts.final_norm(seen[last]), None).double()
    scale = float((logits.to(ours) * ours).sum() / ours.square().sum())
    return ModelLayout(blocks, scale if abs(scale - 1) > 0.01 else 1.0)


def _fit_block(
    parts: Parts, layer: int, resid: Tensor, real: Float[Tensor, "query head key"]
) -> BlockLayout:
    """Choose the layout under which a block gives the attention pattern that the model gave."""
    block, rotation = parts.blocks[layer], parts.rotation(parts.view.indices(range(LENGTH)))
    near = torch.ones(LENGTH, LENGTH, device=real.device).tril().triu(1 - WINDOW)[:, None].bool()
    is_windowed = not real.masked_fill(near, 0).any()

    def error(rope: Rope | None) -> float:
        parts.blocks[layer] = replace(block, rope=rope, window=WINDOW if is_windowed else None)
        with suppress(AttributeError, RuntimeError):  # no rotary module, or tables that do not fit
            q, k, _ = project(parts, layer, resid, rotation, Schedule(()))
            ours = pattern(parts.blocks[layer], q, k, range(LENGTH))
            # On a log scale, since most heads put nearly all their weight on the first token.
            return float(((ours + 1e-20) / (real + 1e-20)).log().abs().mean())
        return torch.inf

    ropes = _ROPES if parts.view.cfg.positional_embedding_type == "rotary" else (None,)
    errors = [error(rope) for rope in ropes]
    # The first that is about as good as the best, so that rounding does not decide a tie.
    best = next(
        (r for r, e in zip(ropes, errors, strict=True) if e <= 2 * min(errors) + 1e-4), None
    )
    return BlockLayout(best, is_windowed, _has_plain_mlp(parts, layer, resid))


def _has_plain_mlp(parts: Parts, layer: int, resid: Tensor) -> bool:
    """Whether the MLP is no more than its linear layers and activation, on large inputs too."""
    block = parts.blocks[layer]
    rows = block.mlp_norm(resid[-1:]) * resid.new_tensor([[1], [-1], [100], [-100]])
    with suppress(AttributeError, RuntimeError, TypeError):
        real, rebuilt = block.mlp(rows), block.bare_mlp(rows, partial(plain_linear, layer=layer))
        rounding = 1e-4 if real.itemsize >= 4 else 0.02
        return bool(((real - rebuilt).norm(dim=1) <= rounding * real.norm(dim=1)).all())
    return False


def _max_tokens(view: ModelView, layout: ModelLayout) -> int | None:
    """The length up to which the model works as it does on a short text, if it has such a limit."""
    config = view.root.config.get_text_config()
    limits = [value for name, value in vars(config).items() if _LENGTH_SETTING.search(name)]
    if not any(block.is_windowed for block in layout.blocks):
        limits.append(getattr(config, "sliding_window", None))
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
        limits.append(rope["original_max_position_embeddings"])
    return min(
        (limit - 1 for limit in limits if isinstance(limit, int) and limit > 0), default=None
    )


@contextmanager
def narrow_windows(view: ModelView) -> Iterator[None]:
    """Narrow every sliding window to `WINDOW` tokens, so that a short pass reaches its edge."""
    holders = [*view.modules, *(vars(module).get("config") for module in view.modules)]
    settings = {id(holder): vars(holder) for holder in holders if hasattr(holder, "__dict__")}
    windows = [(own, size) for own in settings.values() if (size := own.get("sliding_window"))]
    try:
        for own, _ in windows:
            own["sliding_window"] = WINDOW
        yield
    finally:
        for own, window in windows:
            own["sliding_window"] = window
