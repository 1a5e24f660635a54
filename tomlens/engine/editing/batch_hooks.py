"""Applies edits to a batch that the user runs, for `intervene` and `fwd_hooks`.

An *edit* is a change to activations, such as an ablation. `intervene` (`intervention.py`) and
`fwd_hooks` (`exporting.py`) let users apply edits to their own calls of a model. `BatchEditor`
turns each prompt of such a call into an `Item`, its tokens with the edits placed on them, and
`PassEditor` applies those at each *hook point*: a kind of activation (a site) in one layer.

Unlike tomlens's own passes, such a batch may be padded, and may be one step of a generation. So
each *column* of the batch, an index on its sequence axis, first has to be matched with a position
in its prompt.
"""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tomlens.edits.base import GivenEdits, combine
from tomlens.engine.editing.binding import Binder
from tomlens.engine.editing.schedule import Schedule
from tomlens.engine.model.view import Model, ModelView, SiteLayer
from tomlens.engine.runners.jobs import Item, TokenEdits, Tokens
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.text.prompt_format import Format, resolve_format
from tomlens.engine.text.tokens import Encoder, Prompt, TokenPair
from tomlens.stories.pair import Pair

# For each model: the hook points at which an edit was shown to reach its output.
_WRITABLE: WeakKeyDictionary[Model, set[SiteLayer]] = WeakKeyDictionary()


class PaddedPrompt(NamedTuple):
    """One row of a user's batch: its prompt, and where the prompt lies among the padding.

    Attributes:
        prompt: Its tokens, without padding. A token that is not known is -1.
        positions: For each column of the batch, the position in the text, or None for padding.
    """

    prompt: Tokens
    positions: list[int | None]

    def position(self, column: int) -> int | None:
        """Return the position at a column. Columns beyond the batch's are generated tokens."""
        beyond = column - len(self.positions)
        return self.positions[column] if beyond < 0 else len(self.prompt) + beyond


class BatchEditor:
    """A user's edits, checked against a model and ready to be placed on any batch of prompts.

    Creating it runs the model on the texts that a mean ablation or a transplant (a copy of another
    prompt's activations) takes its values from.

    Attributes:
        keys: The hook points at which the edits act.
    """

    def __init__(
        self, model: Model, edits: GivenEdits, pairs: Iterable[Pair] | None, format: Format | None
    ) -> None:
        self.view, self.edits = ModelView(model), combine(edits)
        self.binder = Binder(self.view, Encoder(self.view, resolve_format(format)))
        self.binder.check(self.edits)
        self.binder.learn(pairs, self.edits)
        keys = ((edit.site, edit.layer % self.view.n_layers) for edit in self.edits.steps)
        self.keys = list(dict.fromkeys(keys))
        self.view.check_model()
        for key in self.keys:
            self.view.hook_point(*key)
        runner = ReferenceRunner(self.view)
        if not (known := _WRITABLE.setdefault(model, set())).issuperset(self.keys):
            runner.check_edits(self.edits)
            known.update(self.keys)
        self.binder.prepare(runner)

    @property
    def is_positional(self) -> bool:
        """Whether any edit acts on some tokens only, so that prompts have to be located."""
        return any(edit.scope.at != "everywhere" for edit in self.edits.steps)

    def items(self, rows: Sequence[PaddedPrompt]) -> list[Item]:
        """Return each row's prompt as an item, with the edits placed on its tokens."""
        prompts = [Prompt(Item(row.prompt), {}, [], []) for row in rows]
        lone = [TokenPair(prompt, prompt, f"row {n}") for n, prompt in enumerate(prompts)]
        return [pair.clean.item for one in lone for pair in self.binder.place([one], self.edits)]

    def onward_only(self, count: int) -> list[Item]:
        """Return items for unknown prompts, with only the edits that act after a prompt."""
        return [Item((-1,), token_edits=self.binder.onward(self.edits))] * count

    def rows(self, given: Any, mask: Tensor | None = None, **options: Any) -> list[PaddedPrompt]:
        """Return the rows of a model's input, which may be texts, tokens or embeddings.

        `mask` is the attention mask, and `options` are those with which the model tokenizes texts.
        """
        model = self.view.model
        if isinstance(given, str | list):
            texts = [given] if isinstance(given, str) else given
            prompts = [tuple(model.to_tokens(text, **options)[0].tolist()) for text in texts]
            side = options.get("padding_side") or model.tokenizer.padding_side
            masks = _padding_masks(prompts, side) if mask is None else mask.tolist()
            return [
                PaddedPrompt(p, _positions(real)) for p, real in zip(prompts, masks, strict=True)
            ]
        if given.is_floating_point():  # embeddings, whose tokens are not known
            given = torch.full(given.shape[:2], -1)
        tokens = torch.atleast_2d(given).tolist()
        if mask is None or mask.ndim != 2:
            return [self._unmasked(row) for row in tokens]
        masked = zip(tokens, mask.expand(len(tokens), -1).tolist(), strict=True)
        return [PaddedPrompt(tuple(compress(row, real)), _positions(real)) for row, real in masked]

    def _unmasked(self, tokens: list[int]) -> PaddedPrompt:
        """Find a row's padding with no mask: pad tokens at either end, as in TransformerLens."""
        tokenizer = self.view.model.tokenizer
        real = [column for column, token in enumerate(tokens) if token != tokenizer.pad_token_id]
        start, end = (real[0], real[-1] + 1) if real else (0, len(tokens))
        if start and tokenizer.pad_token_id == tokenizer.bos_token_id:
            start -= 1 if self.view.cfg.default_prepend_bos else 0
        # With no mask the model reads trailing pads, so they count as tokens after the prompt.
        return PaddedPrompt(
            tuple(tokens[start:end]), [*[None] * start, *range(len(tokens) - start)]
        )


class PassEditor:
    """The hook that applies the edits during one forward pass of a user's batch.

    The pass computes `width` columns from column `start` on. Any earlier ones are in a KV cache.
    """

    def __init__(
        self,
        view: ModelView,
        rows: Sequence[PaddedPrompt],
        items: Sequence[Item],
        start: int,
        width: int,
    ) -> None:
        self._view, self._rows, self._start, self._width = view, rows, start, width
        self._token_edits: list[TokenEdits] = [
            () if (position := row.position(column)) is None else item.token_edits_at(position)
            for row, item in zip(rows, items, strict=True)
            for column in range(start, start + width)
        ]
        self._schedule = Schedule(self._token_edits)

    def __call__(self, key: SiteLayer, activation: Tensor) -> Tensor:
        """Return an edited copy of the activation at a hook point."""
        if not self._schedule.wants(*key):
            return activation
        edited = activation.clone(memory_format=torch.contiguous_format)
        by_token = self._view.by_position(key[0], edited, len(self._rows))
        if key[0] == "pattern":
            self._edit_pattern(key, by_token)
        else:
            self._schedule(*key, by_token.flatten(0, 1))
        return edited

    def _edit_pattern(self, key: SiteLayer, by_token: Tensor) -> None:
        """Edit attention one token at a time, over the keys that it would have with no padding."""
        # A sliding window's cache forgets the earliest keys.
        forgotten = self._start + self._width - by_token.shape[-1]
        for members, _, edits in self._schedule.steps[key]:
            for member in members:
                row, query = divmod(member, self._width)
                columns = range(forgotten, self._start + query + 1)
                keys = [c - forgotten for c in columns if self._rows[row].position(c) is not None]
                token = by_token[row, query][None, :, keys]
                for edit in edits:
                    edit.apply(token)
                by_token[row, query][:, keys] = token[0]


def _positions(real: Sequence[int]) -> list[int | None]:
    """Number the real tokens of an attention mask's row, with None for padding."""
    positions = iter(range(len(real)))
    return [next(positions) if is_real else None for is_real in real]


def _padding_masks(prompts: Sequence[Tokens], side: str) -> list[list[int]]:
    """Return the attention mask of these prompts when they are padded on this side."""
    width = max(map(len, prompts))
    masks = [[1] * len(prompt) + [0] * (width - len(prompt)) for prompt in prompts]
    return [mask[::-1] for mask in masks] if side == "left" else masks
