"""Edits as hooks on a batch that the user runs: padded, and perhaps a step of a generation."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tomlens.edits.base import GivenEdits, combine
from tomlens.engine.editing.binding import Binder
from tomlens.engine.editing.schedule import Schedule
from tomlens.engine.model.view import ARCHITECTURES, Model, ModelView
from tomlens.engine.runners.jobs import Item, TokenEdits, Tokens
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.text.prompt_format import Format, resolve_format
from tomlens.engine.text.tokens import Encoder, Prompt, TokenPair
from tomlens.stories.pair import Pair


class Row(NamedTuple):
    """A prompt, and its position in each column of the batch: None for padding."""

    prompt: Tokens
    positions: list[int | None]

    def position(self, column: int) -> int | None:
        beyond = column - len(self.positions)
        return self.positions[column] if beyond < 0 else len(self.prompt) + beyond


class BatchEditor:
    def __init__(
        self, model: Model, edits: GivenEdits, pairs: Iterable[Pair] | None, format: Format | None
    ) -> None:
        self.view, self.edits = ModelView(model), combine(edits)
        self.binder = Binder(self.view, Encoder(self.view, resolve_format(format)))
        self.binder.check(self.edits)
        self.binder.learn(pairs, self.edits)
        self.keys = list(dict.fromkeys((step.site, step.layer) for step in self.edits.steps))
        self.view.check_model()
        for key in self.keys:
            self.view.hook_point(*key)
        runner = ReferenceRunner(self.view)
        if self.view.architecture not in ARCHITECTURES:
            runner.check_edits(self.edits)
        self.binder.prepare(runner)

    @property
    def is_positional(self) -> bool:
        return any(step.scope.at != "everywhere" for step in self.edits.steps)

    def items(self, rows: Sequence[Row]) -> list[Item]:
        prompts = [Prompt(Item(row.prompt), {}, [], []) for row in rows]
        lone = [TokenPair(prompt, prompt, f"row {n}") for n, prompt in enumerate(prompts)]
        return [pair.clean.item for one in lone for pair in self.binder.place([one], self.edits)]

    def onward_only(self, count: int) -> list[Item]:
        """For tokens after prompts that are not known."""
        return [Item((-1,), changes=self.binder.onward(self.edits))] * count

    def rows(self, given: Any, mask: Tensor | None = None, **options: Any) -> list[Row]:
        """Of texts, tokens or embeddings, as the model lays them out with these options."""
        model = self.view.model
        if isinstance(given, str | list):
            texts = [given] if isinstance(given, str) else given
            prompts = [tuple(model.to_tokens(text, **options)[0].tolist()) for text in texts]
            if mask is None:
                side = options.get("padding_side") or model.tokenizer.padding_side
                return _padded(prompts, left=side == "left")
            return [Row(p, _counted(real)) for p, real in zip(prompts, mask.tolist(), strict=True)]
        is_embedded = given.is_floating_point()
        tokens = (
            torch.full(given.shape[:2], -1) if is_embedded else torch.atleast_2d(given)
        ).tolist()
        if mask is None or mask.ndim != 2:
            return [self._unmasked(row) for row in tokens]
        return [
            Row(tuple(t for t, is_real in zip(row, real, strict=True) if is_real), _counted(real))
            for row, real in zip(tokens, mask.expand(len(tokens), -1).tolist(), strict=True)
        ]

    def _unmasked(self, tokens: list[int]) -> Row:
        """Pad tokens at either end are taken for padding, as TransformerLens takes them."""
        tokenizer = self.view.model.tokenizer
        real = [column for column, token in enumerate(tokens) if token != tokenizer.pad_token_id]
        start, end = (real[0], real[-1] + 1) if real else (0, len(tokens))
        if start and tokenizer.pad_token_id == tokenizer.bos_token_id:
            start -= bool(self.view.cfg.default_prepend_bos)
        # With no mask the model reads trailing ones, so they count as tokens after the prompt.
        return Row(tuple(tokens[start:end]), [*[None] * start, *range(len(tokens) - start)])


class PassEditor:
    """The hook of one pass, which holds `width` columns of the rows from `start` on."""

    def __init__(
        self, view: ModelView, rows: Sequence[Row], items: Sequence[Item], start: int, width: int
    ) -> None:
        self._view, self._rows, self._start, self._width = view, rows, start, width
        self._changes: list[TokenEdits] = [
            () if (position := row.position(column)) is None else item.changes_at(position)
            for row, item in zip(rows, items, strict=True)
            for column in range(start, start + width)
        ]
        self._schedule = Schedule(self._changes)

    def __call__(self, key: tuple[str, int], activation: Tensor) -> Tensor:
        if not self._schedule.wants(*key):
            return activation
        edited = activation.clone(memory_format=torch.contiguous_format)
        by_token = self._view.by_position(key[0], edited, len(self._rows))
        if key[0] == "pattern":
            self._edit_pattern(key, by_token)
        else:
            self._schedule(*key, by_token.flatten(0, 1))
        return edited

    def _edit_pattern(self, key: tuple[str, int], by_token: Tensor) -> None:
        """One token at a time, over the keys that it would have if its text ran alone."""
        # A sliding window's cache forgets the earliest keys.
        forgotten = self._start + self._width - by_token.shape[-1]
        for members, _, changes in self._schedule.steps[key]:
            for member in members:
                row, query = divmod(member, self._width)
                columns = range(forgotten, self._start + query + 1)
                keys = [c - forgotten for c in columns if self._rows[row].position(c) is not None]
                token = by_token[row, query][None, :, keys]
                for change in changes:
                    change.apply(token)
                by_token[row, query][:, keys] = token[0]


def _counted(real: Sequence[int]) -> list[int | None]:
    positions = iter(range(len(real)))
    return [next(positions) if is_real else None for is_real in real]


def _padded(prompts: Sequence[Tokens], left: bool) -> list[Row]:
    width = max(map(len, prompts))
    masks = [sorted([1] * len(p) + [0] * (width - len(p)), reverse=not left) for p in prompts]
    return [Row(prompt, _counted(mask)) for prompt, mask in zip(prompts, masks, strict=True)]
