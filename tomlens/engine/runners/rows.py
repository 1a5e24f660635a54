"""One call of a model's own `forward` on a batch of passes, for the batched runner (`batched.py`).

A *pass* is a run of an `Item` (a tokenized prompt with the user's token edits) under patches, as in
`jobs.py`. Here each is one *row* of a batch, and all rows have one length, so nothing is padded. A
`key` is a *hook point*: a kind of activation (a site) and a layer.

Passes of one item are all alike up to their patches. So the tokens before the first patch can come
from the model's KV cache, and a row can *join* the batch at the layer of its first patch, as a copy
of the *leader*: row 0, which has no patch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from threading import get_ident
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import Cache

from tomlens.engine.model.view import OWN_PASS, Hooks, ModelView, SiteLayer, hooks_at
from tomlens.engine.runners.jobs import Item, Pass, Patch, TokenEdit, TokenEdits, Tokens, edits_at
from tomlens.engine.runners.reference import Sources, write_patch

# Stands in for a module's `forward`. It is given that, and then the arguments of the call.
Wrapper = Callable[..., Any]


@dataclass(frozen=True)
class Rows:
    """Passes that run as one batch.

    Attributes:
        counts: For each layer, how many of the passes have joined. They are always the first ones.
        start: The first position that is computed. Earlier ones are in a cache.
        has_leader: Whether the first pass is there only so that the others can join.
    """

    passes: Sequence[Pass]
    counts: Sequence[int]
    start: int = 0
    has_leader: bool = False

    @property
    def own(self) -> Sequence[Pass]:
        """The passes that were asked for, which is all but a leader."""
        return self.passes[self.has_leader :]

    def run(
        self,
        view: ModelView,
        texts: Sequence[Tokens],
        sources: Sources,
        cache: Cache | None = None,
        keeps: Hooks | None = None,
    ) -> Float[Tensor, "row pos vocab"]:
        """Run each pass on its text from `start` on, and return the model's output.

        Args:
            texts: For each pass, its prompt and any tokens that follow.
            sources: The values that the patches copy.
            cache: Holds the tokens before `start`, and is extended in place.
            keeps: Hooks that see the activations after all edits and patches.
        """
        # With a leader, the model prepares masks and positions for one row, and they broadcast.
        texts = texts[:1] if self.has_leader else texts
        tokens = view.indices([text[self.start :] for text in texts]).to(view.device)
        options: dict[str, Any] = {"attention_mask": tokens.new_ones(len(texts), len(texts[0]))}
        if view.is_bridge:
            options |= {"use_cache": cache is not None, "past_key_values": cache}
        with ExitStack() as stack:
            stack.callback(OWN_PASS.reset, OWN_PASS.set(True))
            stack.enter_context(view.hooked(self._writes(view, len(texts[0]), sources)))
            stack.enter_context(view.hooked(keeps or {}))
            for layer, count in enumerate(self.counts if self.has_leader else ()):
                stack.enter_context(wrapped(view.model.blocks[layer], partial(_join, count)))
            return view.model(tokens, **options)

    def _writes(self, view: ModelView, length: int, sources: Sources) -> Hooks:
        """Return the hooks that apply each row's token edits, and then its patches."""
        patches: dict[SiteLayer, list[tuple[int, Patch]]] = defaultdict(list)
        rows_of: dict[Item, list[int]] = defaultdict(list)
        for row, run in enumerate(self.passes):
            rows_of[run.item].append(row)
            for patch in run.patches:
                columns = tuple(position - self.start for position in patch.positions)
                moved = replace(patch, positions=columns) if self.start else patch
                patches[patch.site, patch.layer].append((row, moved))

        edits: dict[SiteLayer, list[tuple[TokenEdit, list[int], list[int]]]] = defaultdict(list)
        # The items' edits come first, and then those of single passes.
        placed = [(item, item.token_edits, rows) for item, rows in rows_of.items()]
        placed += [(run.item, run.edits, [row]) for row, run in enumerate(self.passes)]
        for item, listed, rows in placed:
            columns_of: dict[TokenEdits, list[int]] = defaultdict(list)
            for at in range(self.start, length) if listed else ():
                columns_of[edits_at(listed, at, len(item.prompt))].append(at - self.start)
            for token_edits, alike in columns_of.items():
                for edit in token_edits:
                    edits[edit.site, edit.layer].append((edit, rows, alike))

        def write(key: SiteLayer, activation: Tensor) -> Tensor:
            count = self.counts[key[1]]
            edited = activation.clone(memory_format=torch.contiguous_format)
            by_token = view.by_position(key[0], edited, count)
            for edit, rows, columns in edits.get(key, ()):
                _apply(edit, by_token, [row for row in rows if row < count], columns)
            for row, patch in patches.get(key, ()):
                write_patch(by_token[row : row + 1], patch, sources)
            return edited

        return hooks_at({*edits, *patches}, write)


def _apply(
    edit: TokenEdit, by_token: Float[Tensor, "row pos *site"], rows: list[int], columns: list[int]
) -> None:
    """Apply a token edit in place, at these columns of these rows."""
    if edit.site == "pattern":  # each token has its own number of keys, and there is no cache
        for column in columns:
            picked = by_token[rows, column, :, : column + 1]
            edit.apply(picked)
            by_token[rows, column, :, : column + 1] = picked
        return
    index = torch.tensor(rows, device=by_token.device)[:, None], columns
    picked = by_token[index].contiguous()
    edit.apply(picked.flatten(0, 1))
    by_token[index] = picked


def _join(count: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a block with its input filled up to `count` rows, by copies of the leader."""
    resid = args[0] if args else kwargs.pop("hidden_states")
    if len(resid) < count:
        resid = torch.cat([resid, resid[:1].expand(count - len(resid), -1, -1)])
    if (
        kwargs.get("alibi") is not None
    ):  # its first axis is rows times heads, so it cannot broadcast
        kwargs["alibi"] = kwargs["alibi"].repeat(count, 1, 1)
    return forward(resid, *args[1:], **kwargs) if args else forward(hidden_states=resid, **kwargs)


@contextmanager
def wrapped(module: nn.Module, wrapper: Wrapper) -> Iterator[None]:
    """Have this thread's calls of a module go through a wrapper, for the length of a `with`."""
    # Through `vars`, since a bridge's component hands new attributes on to the module inside it.
    own, forward, thread = vars(module), module.forward, get_ident()
    had_own = "forward" in own

    def call(*args: Any, **kwargs: Any) -> Any:
        return (partial(wrapper, forward) if get_ident() == thread else forward)(*args, **kwargs)

    own["forward"] = call
    try:
        yield
    finally:
        del own["forward"]
        if had_own:
            own["forward"] = forward
