"""`fwd_hooks`: a user's edits as plain TransformerLens hooks.

An *edit* is a change to activations, such as an ablation or an added vector. `tomlens.fwd_hooks` is
for users who attach hooks themselves. Such a hook sees only its activation, so the code here works
out from the tensor's shape which tokens a pass holds, and refuses where it cannot tell.
`batch_hooks.py` then applies the edits. `tomlens.intervene` does the same job with fewer limits,
because it also sees the call's arguments.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.edits.base import GivenEdits
from tomlens.edits.sites import hook_name
from tomlens.engine.editing.batch_hooks import BatchEditor, PaddedPrompt, PassEditor
from tomlens.engine.model.threads import outside_other_threads_methods
from tomlens.engine.model.view import Model, SiteLayer
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, check_choice
from tomlens.stories.pair import Pair


def fwd_hooks(
    model: Model,
    edits: GivenEdits,
    prompts: str | Sequence[str] | Tensor | None = None,
    *,
    padding_side: str | None = None,
    pairs: Iterable[Pair] | None = None,
    format: Format | None = None,
) -> list[tuple[str, Callable[..., Tensor | None]]]:
    """Turn edits into TransformerLens hooks, for `model.run_with_hooks` or `model.hooks`.

    A hook sees neither padding nor where a prompt ends, so give the `prompts` that you will run.
    Without them, each pass is taken for one whole prompt, and a pass of one token for a generated
    token. Generation with no cache then cannot be edited, and is refused.

    Args:
        model: The model that the hooks are for.
        edits: The edits. An adapter is refused, since it changes weights: use `intervene`.
        prompts: The texts or tokens that you will run.
        padding_side: On which side texts are padded; by default the tokenizer's. `model.generate`
            pads on the "left".
        pairs: If edits name spans: the pairs that the prompts come from.
        format: How those pairs, a mean's reference and a transplant's source are tokenized.

    Returns:
        A list of hooks, each with the name of its hook point.

    Examples:
        >>> hooks = tomlens.fwd_hooks(model, tomlens.ablate([(1, 0)]), pairs[0].clean)
        >>> [name for name, _ in hooks]
        ['blocks.1.attn.hook_z']
        >>> logits = model.run_with_hooks(pairs[0].clean, fwd_hooks=hooks)
    """
    check_choice("padding_side", padding_side, ("left", "right", None))
    prompts = _checked(prompts)
    editor = BatchEditor(model, edits, pairs, format)
    if editor.edits.low_rank:
        raise TomlensError("An adapter changes weights, not hook points. Use tomlens.intervene.")
    options: dict[str, Any] = {"padding_side": padding_side} if padding_side else {}
    given = [] if prompts is None else editor.rows(prompts, **options)
    items, latest = editor.items(given), list[Tensor]()
    # One hook point, in the earliest layer, checks each pass for generation with no cache.
    first = min(editor.keys, key=lambda key: (key[1], key[0] == "pattern"), default=None)

    def edit(key: SiteLayer, activation: Tensor, hook: Any = None) -> Tensor:
        batch = len(activation) if activation.ndim > 2 else len(given) or 1
        by_token = editor.view.by_position(key[0], activation, batch)
        width = by_token.shape[1]
        _check_shape(editor, given, batch, width)
        if not given and editor.is_positional and key == first:
            _check_not_regrown(latest, by_token[0])
        rows = given or [PaddedPrompt((-1,) * width, list(range(width)))] * batch
        columns = len(rows[0].positions)
        # Whether this pass is one generated token, with the earlier ones in a KV cache.
        is_cached = width == 1 and (not given or columns > 1)
        placed = items or (editor.onward_only(batch) if is_cached else editor.items(rows))
        # Only an attention pattern shows how many tokens are cached, and only there does it matter.
        cached = max(columns, activation.shape[-1] - 1) if key[0] == "pattern" else columns
        start = cached if is_cached else 0
        return PassEditor(editor.view, rows, placed, start, width)(key, activation)

    return [
        (hook_name(*key), outside_other_threads_methods(partial(edit, key))) for key in editor.keys
    ]


def _checked(prompts: Any) -> Any:
    """Check the argument `prompts`, and return it as a text, a list of texts, a tensor or None."""
    if isinstance(prompts, np.ndarray) and prompts.dtype.kind in "iu":
        return torch.as_tensor(prompts)
    if isinstance(prompts, str | Tensor | None):
        return prompts
    texts = list(prompts) if isinstance(prompts, Iterable) else []
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TomlensError("prompts must be a text, a list of texts, or a tensor of tokens.")
    return texts


def _check_shape(editor: BatchEditor, given: list[PaddedPrompt], batch: int, width: int) -> None:
    """Refuse a pass whose tokens cannot be matched with the prompts that were given, if any."""
    if not given:
        if batch > 1 and editor.is_positional:
            raise TomlensError(
                "These hooks cannot see a batch's padding. Give fwd_hooks the prompts, or use "
                "tomlens.intervene."
            )
        return
    columns = len(given[0].positions)
    if len(given) != batch or 1 < width < columns:
        raise TomlensError(
            f"These hooks were made for {len(given)} × {columns} tokens, but got {batch} × "
            f"{width}. Give fwd_hooks the prompts that you run."
        )
    if width != columns and any(row.positions[-1] is None for row in given):
        raise TomlensError(
            "These hooks were made for prompts padded on the right, but generation pads on the "
            "left. Give fwd_hooks padding_side='left', or use tomlens.intervene."
        )


def _check_not_regrown(latest: list[Tensor], values: Float[Tensor, "pos *site"]) -> None:
    """Refuse a pass that repeats the previous one with one more token, as uncached generation does.

    `latest` holds a sample of the previous pass's values, and gets this one's.
    """
    values = values.detach()[..., :4].float()  # a pattern's last axis grows
    is_longer = bool(latest) and latest[0].shape == values[:-1].shape
    if is_longer and torch.allclose(latest[0], values[:-1], rtol=0.02, atol=1e-3):
        raise TomlensError(
            "This pass is the last one and one more token, as in generation with no cache, so it "
            "is not known where the prompt ends. Give fwd_hooks the prompts, or use "
            "tomlens.intervene."
        )
    latest[:] = [values.clone()]
