"""How the batched runner (`batched.py`) cuts passes into batches that fit in memory.

A *pass* is a run of an `Item` (a tokenized prompt with its answers) under patches, as in `jobs.py`.
It becomes one *row* of a batch, and may *join* the batch at a later layer, as `rows.py` explains. A
*branch* is an answer without its last token: what must follow the prompt to score that answer.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import NamedTuple

import torch

from tomlens.edits.sites import SCORES
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Copy, Item, Pass, Tokens, shared_length
from tomlens.engine.runners.rows import Rows
from tomlens.errors import warn

# With fewer passes of one item, sharing their beginning costs more than it saves.
_MIN_PASSES_TO_SHARE = 3
# The sites that have an axis of keys, of which a cache may have dropped some.
KEYED = ("pattern", SCORES)


class Shortcuts(NamedTuple):
    """What the batched runner may do on a model, beyond batching. `shortcuts.py` finds that out.

    Attributes:
        picks_positions: Unembed only the positions that are scored.
        picks_tokens: Also unembed only the tokens that a metric reads.
        cache_length: The length of the longest text for which the model's cache may be used.
        last_join: The last layer at which a row may join a batch.
    """

    picks_positions: bool = False
    picks_tokens: bool = False
    cache_length: int = 0
    last_join: int = 0


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out. Except on CUDA, only its text tells."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def branches(item: Item) -> list[Tokens]:
    """Return an item's branches. If all its answers have one token, that is one empty branch."""
    return [answer[:-1] for answer in item.answers if answer[:-1]] or [()]


class Batcher:
    """Cuts passes into batches, and cuts them again if memory runs out.

    Attributes:
        max_tokens: The most tokens that a batch computes.
        max_numbers: About the most numbers that it holds.
        max_rows: The most passes in it.
    """

    def __init__(self, view: ModelView, shortcuts: Shortcuts) -> None:
        self._view, self._shortcuts = view, shortcuts
        self.max_tokens, self.max_numbers = 2048, 2**27
        if view.device.type == "cuda":  # a quarter of the free memory, in float32
            self.max_tokens = 16384
            self.max_numbers = torch.cuda.mem_get_info(view.device)[0] // 16
        self.max_rows = self.max_tokens
        self._recurrent_layers = view.n_layers - len(view.layers_with("head"))

    def simplified(self, passes: Iterable[Pass]) -> list[Pass]:
        """Return new passes without what changes nothing. Those left unpatched become one object.

        A lone patch changes nothing where it copies a token that has the same past in both items.
        """
        unpatched: dict[Item, Pass] = {}
        shared: dict[tuple[Item, Item], int] = {}
        found = []
        for run in passes:
            item, patches = run.item, run.patches
            if len(patches) == 1 and not run.edits and isinstance(new := patches[0].new, Copy):
                if (item, new.item) not in shared:
                    shared[item, new.item] = self._same_past(item, new.item)
                links = zip(patches[0].positions, new.positions, strict=True)
                end = shared[item, new.item]
                changed = {to for to, source in links if to != source or to >= end}
                patches = (patches[0].within(changed),) if changed else ()
            if not (patches or run.edits):
                found.append(unpatched.setdefault(item, Pass(item)))
            else:
                found.append(copy(run) if patches == run.patches else Pass(item, patches))
        return found

    def _same_past(self, a: Item, b: Item) -> int:
        """Return how many tokens at the beginning of two items have the same activations."""
        if not (self.may_cache(a, keyed=True) and self.may_cache(b, keyed=True)):
            return 0  # the same question: whether a beginning is independent of what follows
        tokens = ([(t, one.token_edits_at(n)) for n, t in enumerate(one.prompt)] for one in (a, b))
        return shared_length(*tokens)

    def may_cache(self, item: Item, more: int = 0, *, keyed: bool = False) -> bool:
        """Whether a cache may serve an item, with its answers and this many more tokens.

        An edit of an attention pattern rules that out, unless `keyed` is set.
        """
        edits = (edit for placed in item.token_edits for edit in placed.token_edits)
        length = len(item.prompt) + max(map(len, branches(item))) + more
        is_short = length <= self._shortcuts.cache_length
        return is_short and (keyed or not any(edit.site in KEYED for edit in edits))

    def batches(
        self, passes: Iterable[Pass], read_from: int | None = None, more: int = 0
    ) -> Iterator[Rows]:
        """Cut passes into batches.

        Args:
            read_from: The first position whose values are needed, if that is not the prompt's last.
            more: How many tokens will be generated. If any, the rows share nothing.
        """
        by_item: dict[Item, list[Pass]] = defaultdict(list)
        by_lengths: dict[tuple[int, ...], list[Pass]] = defaultdict(list)
        for run in passes:
            by_item[run.item].append(run)
        for item, own in by_item.items():
            if len(own) >= _MIN_PASSES_TO_SHARE and not more:
                yield from self._shared(item, own, item.last if read_from is None else read_from)
            else:
                by_lengths[len(item.prompt), *map(len, branches(item))] += own
        for rest in by_lengths.values():
            while rest:
                size = self._size(rest[0].item, 0, more)
                yield self.whole(rest[:size])
                rest = rest[size:]

    def whole(self, passes: Sequence[Pass], start: int = 0) -> Rows:
        """Return the batch in which all these passes run through all layers."""
        return Rows(passes, [len(passes)] * self._view.n_layers, start)

    def _shared(self, item: Item, passes: list[Pass], read_from: int) -> Iterator[Rows]:
        """Cut the passes of one item into batches that skip the tokens and layers they can."""
        last_join, latest = self._shortcuts.last_join, read_from if self.may_cache(item) else 0

        def start(run: Pass) -> int:
            firsts = (0 if key[0] in KEYED else min(at, default=0) for key, at in run.places())
            return min([latest, *firsts])

        def join(run: Pass) -> int:
            return min([last_join, *(layer for (_, layer), _ in run.places())])

        rest = sorted(passes, key=lambda run: (start(run), join(run)))
        while rest:
            first = start(rest[0])
            size = self._size(item, first)
            taken, rest = sorted(rest[:size], key=join), rest[size:]
            joins = list(map(join, taken))
            if sum(joins) <= self._view.n_layers:  # a leader would cost more than it saves
                yield self.whole(taken, first)
            else:
                counts = [1 + bisect_right(joins, n) for n in range(self._view.n_layers)]
                yield Rows([Pass(item), *taken], counts, first, has_leader=True)

    def _size(self, item: Item, start: int, more: int = 0) -> int:
        """Return how many rows like this item fit in a batch."""
        tokens = len(item.prompt) + max(map(len, branches(item))) - start
        by_memory = self.max_numbers // self.per_row(item, start, more)
        return max(1, min(self.max_rows, self.max_tokens // tokens, by_memory))

    def per_row(self, item: Item, start: int, more: int = 0) -> int:
        """About how many numbers a row needs: in a block, for its logits and in a cache."""
        view, cfg, later = self._view, self._view.cfg, list(map(len, branches(item)))
        length = len(item.prompt) + max(later) + more
        per_token = 8 * cfg.d_model + 4 * (cfg.d_mlp or 4 * cfg.d_model) + 3 * cfg.n_heads * length
        places = 1 + sum(later) if self._shortcuts.picks_positions else length
        numbers = (length - start) * per_token + 4 * places * cfg.d_vocab
        if start or more:
            numbers += 2 * view.n_layers * view.n_kv_heads * cfg.d_head * length
            numbers += 256 * cfg.d_model * self._recurrent_layers
        return numbers

    def run(
        self,
        passes: Iterable[Pass],
        compute: Callable[[Rows], object],
        read_from: int | None = None,
        more: int = 0,
    ) -> None:
        """Call `compute` on each of `batches`. One that runs out of memory is halved and redone."""
        for rows in self.batches(passes, read_from, more):
            try:
                compute(rows)
                continue
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or (len(rows.passes) == 1 and not rows.start):
                    raise
            # The retry is outside the handler, whose traceback kept the failed batch in memory.
            self.max_rows = max(1, len(rows.own) // 2)
            torch.cuda.empty_cache()
            warn("Out of memory, so the batch was halved. The numbers are the same.", always=True)
            self.run(rows.own, compute, read_from, more)
