"""The same sweep in three other tools. Each runs all pairs as one batch, with no gradients.

A peer caches the clean run once, and then gives the mean metric of any list of cells.
"""

from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from transformer_lens import patching, utilities

Cells = list[tuple[int, int]]  # layer, and head or token
Sweeper = Callable[[Cells], list[float]]


@dataclass
class Task:
    bridge: Any
    # The same weights, as a plain Hugging Face model.
    native: Any
    site: str
    at: str
    clean: Tensor
    corrupt: Tensor
    options: Tensor

    def metric(self, logits: Tensor) -> Tensor:
        picked = logits[:, -1].gather(1, self.options)
        return (picked[:, 0] - picked[:, 1]).mean()

    def index(self, column: int) -> tuple[Any, ...]:
        """A cell's part of the input of its module."""
        if self.site == "resid":
            return slice(None), column
        size = self.bridge.cfg.d_head
        tokens = -1 if self.at == "last" else slice(None)
        return slice(None), tokens, slice(column * size, (column + 1) * size)

    def modules(self, root: Any) -> list[Any]:
        """For each layer, the module whose input is patched."""
        is_gpt2 = self.native.config.model_type == "gpt2"
        blocks = list(root.transformer.h if is_gpt2 else root.model.layers)
        if self.site == "resid":
            return blocks
        return [block.attn.c_proj if is_gpt2 else block.self_attn.o_proj for block in blocks]


def transformer_lens(task: Task) -> Sweeper:
    name, setter = {
        ("head", "last"): ("z", patching.layer_pos_head_vector_patch_setter),
        ("resid", "each"): ("resid_pre", patching.layer_pos_patch_setter),
        ("head", "all"): ("z", patching.layer_head_vector_patch_setter),
    }[task.site, task.at]
    names = [utilities.get_act_name(name, layer) for layer in range(task.bridge.cfg.n_layers)]
    _, cache = task.bridge.run_with_cache(task.clean, names_filter=names)

    def sweep(cells: Cells) -> list[float]:
        index = pd.DataFrame(cells, columns=["layer", "column"])
        if task.at == "last":
            index.insert(1, "pos", task.clean.shape[1] - 1)
        arguments = task.bridge, task.corrupt, cache, task.metric, setter, name
        with redirect_stderr(StringIO()):
            return patching.generic_activation_patch(*arguments, index_df=index).tolist()

    return sweep


def hook_loop(task: Task) -> Sweeper:
    modules, cache = task.modules(task.native), []
    run = partial(task.native, logits_to_keep=1, use_cache=False)
    hooks = [m.register_forward_pre_hook(lambda _, args: cache.append(args[0])) for m in modules]
    run(task.clean)
    for hook in hooks:
        hook.remove()

    def cell(layer: int, column: int) -> float:
        def write(_: Any, args: tuple[Tensor, ...]) -> None:
            args[0][task.index(column)] = cache[layer][task.index(column)]

        with modules[layer].register_forward_pre_hook(write):
            return task.metric(run(task.corrupt).logits).item()

    return lambda cells: [cell(*one) for one in cells]


def nnsight(task: Task) -> Sweeper:
    from nnsight import NNsight

    model, cache = NNsight(task.native), []
    modules, options = task.modules(model), {"logits_to_keep": 1, "use_cache": False}
    with model.trace(task.clean, **options):
        for module in modules:
            cache.append(module.input.save())

    def cell(layer: int, column: int) -> float:
        index = task.index(column)
        with model.trace(task.corrupt, **options):
            modules[layer].input[index] = cache[layer][index]
            logits = model.lm_head.output.save()
        return task.metric(logits).item()

    return lambda cells: [cell(*one) for one in cells]


PEERS = {"TransformerLens": transformer_lens, "nnsight": nnsight, "Hook loop": hook_loop}


def make_task(bridge: Any, native: Any, pairs: list[Any], site: str, at: str) -> Task:
    texts = (bridge.to_tokens([getattr(p, side) for p in pairs]) for side in ("clean", "corrupt"))
    tokens = [[bridge.to_single_token(f" {word}") for word in (p.answer, p.foil)] for p in pairs]
    return Task(bridge, native, site, at, *texts, torch.tensor(tokens, device=bridge.cfg.device))
