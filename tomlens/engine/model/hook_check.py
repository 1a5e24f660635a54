"""The check on first use of a model: that its hooks hold what their names say.

TransformerLens gives every architecture the same hook names, whatever stands behind them. So
`ModelView.check_model` (`view.py`) has one short pass run here. It shows the shape of the tensor at
each *site*, a kind of activation such as "resid" or "head", in each layer. It also shows whether
every adapter, such as a LoRA from the peft library, really runs. A site that fails is refused only
when a call asks for it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tomlens.edits.sites import ALL_HOOKS, NEURON, SCORES, hook_name
from tomlens.errors import TomlensError
from tomlens.private_names import forward_hooks, has_accelerate_hook, set_forward_hooks, submodule

if TYPE_CHECKING:
    from tomlens.engine.model.view import ModelView, SiteLayer


def find_unusable_sites(view: ModelView) -> dict[SiteLayer, str]:
    """Run one short pass, and return for each hook point that cannot be used the reason why.

    Raises:
        TomlensError: If the model cannot run, adds tokens to a prompt, or has an adapter that the
        pass never reaches.
    """
    is_loaded_on_use = any(map(has_accelerate_hook, view.modules))
    if any(device.type == "meta" for device in view.devices) and not is_loaded_on_use:
        return {}  # some weights have no values, so there is no pass to look at
    seen: dict[SiteLayer, Tensor] = {}
    # The adapters that have not run yet.
    idle = {module for module in view.modules if is_unmerged_adapter(module)}

    def keep(key: SiteLayer, _: nn.Module, __: Any, output: Any) -> None:
        seen[key] = output

    # The length differs from the numbers of heads, so that swapped axes show in a shape.
    counts = view.n_heads, view.n_kv_heads
    length = min(next(n for n in (5, 7, 3) if n not in counts), view.cfg.n_ctx)
    with view.inference(), without_hooks(view), ExitStack() as hooks:
        for key in ((site, layer) for layer in range(view.n_layers) for site in ALL_HOOKS):
            if point := view.points.get(hook_name(*key)):
                hooks.enter_context(point.register_forward_hook(partial(keep, key)))
        for module in idle:
            hooks.enter_context(module.register_forward_hook(lambda m, *_: idle.discard(m)))
        try:
            logits = view.run(view.indices([sample_tokens(view, length)]))
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise TomlensError(
                f"TransformerLens cannot run this model ({error}). Choose another."
            ) from error
    if logits.shape[1] != length:
        raise TomlensError(
            "This model adds tokens of its own to a prompt, as prompt tuning does, so positions "
            "would be misread. Use the model without that adapter."
        )
    if idle:
        raise TomlensError(
            "This model has a LoRA or another adapter that TransformerLens passes by, so the base "
            "model would be measured. Give the PeftModel to tomlens.load_model, without "
            "quantization, or merge it first with peft's merge_and_unload()."
        )
    faults = {key: _fault(view, key, length, seen) for key in seen}
    return {key: fault for key, fault in faults.items() if fault}


def sample_tokens(view: ModelView, count: int) -> list[int]:
    """Return some arbitrary but fixed tokens, for a check of the model."""
    return [(1009 + 211 * index) % view.cfg.d_vocab for index in range(count)]


def _fault(
    view: ModelView, key: SiteLayer, length: int, seen: dict[SiteLayer, Tensor]
) -> str | None:
    """Return what is wrong with the value that was seen at a hook point, or None."""
    (site, layer), values = key, seen[key]
    if not isinstance(values, Tensor):
        return f"holds a {type(values).__name__}, not a tensor"
    heads, width = view.heads(site), view.width(site, layer)
    expected: list[tuple[int, ...]]
    if site in ("pattern", SCORES):
        expected = [(1, view.n_heads, length, length)]
    elif heads:
        expected = [(1, length, heads, width), (1, length, heads * width)]
    else:
        expected = [(1, length, width), (length, width)]
    output = seen.get(("mlp", layer))
    # In some models the hook for the neurons holds the MLP's output instead.
    is_output = isinstance(output, Tensor) and output.any() and torch.equal(values, output)
    if site == NEURON and (is_output or _has_experts(view.model.blocks[layer])):
        return "is not one layer of neurons, as in a mixture of experts"
    if tuple(values.shape) not in expected:
        return f"has the shape {tuple(values.shape)}, where the model's config gives {expected[0]}"
    return None


def _has_experts(block: nn.Module) -> bool:
    return any("experts" in name for name, _ in block.named_modules())


def is_unmerged_adapter(module: nn.Module) -> bool:
    """Whether a module is a peft layer that is switched on and not merged into its `base_layer`."""
    if submodule(module, "base_layer") is None:
        return False
    return not (getattr(module, "merged", False) or getattr(module, "disable_adapters", False))


@contextmanager
def without_hooks(view: ModelView) -> Iterator[None]:
    """Take the user's hooks off for a check: they may fail on any prompts but the user's own."""
    attached = {point: forward_hooks(point) for point in view.points.values()}
    try:
        for point, hooks in attached.items():
            set_forward_hooks(point, type(hooks)())
        yield
    finally:
        for point, hooks in attached.items():
            set_forward_hooks(point, hooks)
