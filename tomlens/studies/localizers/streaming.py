"""A model's responses to stimuli, a block at a time, so that memory does not grow with them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tomlens.engine.run.activations import read_prompts
from tomlens.engine.run.checkpoint import Checkpoint
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.loop import Piece
from tomlens.engine.runners.jobs import Item
from tomlens.studies.localizers.moments import Moments
from tomlens.studies.localizers.responses import Responses, gather

BLOCK = 32
# A unit is massive where it is ever so many times its block's median magnitude.
MASSIVE = 100


def _blocks(situations: np.ndarray) -> Iterator[slice]:
    """Of about BLOCK items each, cut between situations."""
    start = 0
    for end in range(1, len(situations) + 1):
        is_last = end == len(situations)
        if is_last or (end - start >= BLOCK and situations[end] != situations[end - 1]):
            yield slice(start, start := end)


class Stream:
    """`gathered` has the moments. With `keep`, for cross-validation, `kept` has the responses."""

    def __init__(self, experiment: Experiment, site: str, keep: bool) -> None:
        self._experiment, self._site, self._keep = experiment, site, keep
        view = experiment.view
        self.shape = view.n_layers, view.units(site)
        self.gathered: dict[Any, Moments] = {}
        self._blocks: dict[str, list[Responses]] = defaultdict(list)
        self._peaks, self._medians, self._count = np.zeros(self.shape), np.zeros(self.shape[0]), 0

    def run(
        self,
        items: Mapping[str, Sequence[Item]],
        situations: Mapping[str, np.ndarray],
        pairs: Sequence[tuple[str, str]],
    ) -> None:
        """A situation's items must stand together, and those of `pairs` in one order."""
        if not self._experiment.loop.checkpoint.has_folder:
            # Keeping every response in case of an interrupt would defeat the streaming.
            self._experiment.loop.checkpoint = Checkpoint()
        total = sum(map(len, items.values()))
        together = [*pairs, *((name,) for name in items if not any(name in pair for pair in pairs))]
        with self._experiment.loop.bar("localize", total, "texts") as bar:
            for names in together:
                for part in _blocks(own := situations[names[0]]):
                    read = self._read({name: items[name][part] for name in names})
                    block = {name: found._replace(groups=own[part]) for name, found in read.items()}
                    for key, moments in gather(block, [p for p in pairs if p == names]).items():
                        self.gathered[key] = (
                            self.gathered[key] + moments if key in self.gathered else moments
                        )
                    for name, responses in block.items() if self._keep else ():
                        self._blocks[name].append(responses)
                    bar.update(sum(len(found.values) for found in block.values()))

    @property
    def kept(self) -> dict[str, Responses]:
        return {
            name: Responses(*(np.concatenate(part) for part in zip(*blocks, strict=True)))
            for name, blocks in self._blocks.items()
        }

    @property
    def massive(self) -> Bool[np.ndarray, "layer unit"]:
        """Only of the residual stream: most neurons are off, so their median says nothing."""
        is_high = self._peaks > MASSIVE * self._medians[:, None] / self._count
        return is_high & (self._site == "resid_post")

    def _read(self, block: Mapping[str, Sequence[Item]]) -> dict[str, Responses]:
        items = [item for of_condition in block.values() for item in of_condition]
        pieces = [Piece(f"a text of {name!r}", [item]) for name in block for item in block[name]]

        def last_and_peak(_: int, read: Float[Tensor, "layer pos *site"]) -> Tensor:
            sizes = read.float().norm(dim=-1) if self._site == "head" else read.float().abs()
            return torch.stack([sizes[:, -1], torch.amax(sizes, 1)])

        # Massive activations lie mostly at the first token, so the residual stream is read whole.
        lasts = None if self._site == "resid_post" else [(item.last,) for item in items]
        layers = range(self.shape[0])
        found = read_prompts(self._experiment, "", pieces, self._site, layers, last_and_peak, lasts)
        values, peaks = np.stack(found, 1)
        self._peaks = np.maximum(self._peaks, peaks.max(0))
        self._medians += np.median(values, axis=2).sum(0)
        self._count += len(items)
        everything = Responses(
            values.reshape(len(items), -1), np.array([len(i.prompt) for i in items], float)
        )
        conditions = np.repeat(list(block), list(map(len, block.values())))
        return {name: everything.take(conditions == name) for name in block}
