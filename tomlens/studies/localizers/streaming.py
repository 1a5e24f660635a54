"""Running stimuli through a model in batches, so that memory does not grow with their number.

`localizers.localize` uses a `Stream` to measure how each unit responds to each *condition*, or kind
of text. A unit is a residual dimension, a neuron or a head, as `site` says. Only running means and
variances (*moments*) are kept. An *item* is one tokenized text. Items that tell the same
*situation* are averaged first, so they must stay in one batch.
"""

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

BATCH_SIZE = 32
# A unit has a massive activation if it is ever this many times its layer's median magnitude.
MASSIVE_RATIO = 100


def _batches(situations: np.ndarray) -> Iterator[slice]:
    """Cut items into batches of about `BATCH_SIZE`, without splitting a situation."""
    start = 0
    for end in range(1, len(situations) + 1):
        is_last = end == len(situations)
        if is_last or (end - start >= BATCH_SIZE and situations[end] != situations[end - 1]):
            yield slice(start, start := end)


class Stream:
    """Runs stimuli through a model, and accumulates the moments of every unit's responses.

    A response is a unit's absolute value, or a head's norm, at the last token.

    Args:
        keep: Also keep the responses themselves, for cross-validation.

    Attributes:
        shape: The number of layers, and of units in each.
        moments_of: The moments of each condition, and of each paired difference.
    """

    def __init__(self, experiment: Experiment, site: str, keep: bool) -> None:
        self._experiment, self._site, self._keep = experiment, site, keep
        view = experiment.view
        self.shape = view.n_layers, view.units(site)
        self.moments_of: dict[Any, Moments] = {}
        self._kept: dict[str, list[Responses]] = defaultdict(list)
        self._peaks, self._medians, self._count = np.zeros(self.shape), np.zeros(self.shape[0]), 0

    def run(
        self,
        items: Mapping[str, Sequence[Item]],
        situations: Mapping[str, np.ndarray],
        pairs: Sequence[tuple[str, str]],
    ) -> None:
        """Run each condition's items.

        The items of a situation must be adjacent, and the two conditions of each of `pairs` must
        have their items in the same order.
        """
        if not self._experiment.loop.checkpoint.has_folder:
            # Keeping every response in case of an interrupt would defeat the streaming.
            self._experiment.loop.checkpoint = Checkpoint()
        total = sum(map(len, items.values()))
        together = [*pairs, *((name,) for name in items if not any(name in pair for pair in pairs))]
        with self._experiment.loop.bar("localize", total, "texts") as bar:
            for names in together:
                for part in _batches(own := situations[names[0]]):
                    read = self._read({name: items[name][part] for name in names})
                    batch = {name: found._replace(groups=own[part]) for name, found in read.items()}
                    for key, moments in gather(batch, [p for p in pairs if p == names]).items():
                        before = self.moments_of.get(key)
                        self.moments_of[key] = moments if before is None else before + moments
                    for name, responses in batch.items() if self._keep else ():
                        self._kept[name].append(responses)
                    bar.update(sum(len(found.values) for found in batch.values()))

    @property
    def kept(self) -> dict[str, Responses]:
        """The responses of each condition, if they were kept."""
        return {
            name: Responses(*(np.concatenate(part) for part in zip(*batches, strict=True)))
            for name, batches in self._kept.items()
        }

    @property
    def massive(self) -> Bool[np.ndarray, "layer unit"]:
        """Which units had a massive activation at any token.

        Only the residual stream can have them: most neurons are off, so their median says nothing.
        """
        is_high = self._peaks > MASSIVE_RATIO * self._medians[:, None] / self._count
        return is_high & (self._site == "resid_post")

    def _read(self, batch: Mapping[str, Sequence[Item]]) -> dict[str, Responses]:
        """Read the responses to one batch, and note each unit's peak and each layer's median."""
        items = [item for of_condition in batch.values() for item in of_condition]
        pieces = [Piece(f"a text of {name!r}", [item]) for name in batch for item in batch[name]]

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
        lengths = np.array([len(item.prompt) for item in items], float)
        everything = Responses(values.reshape(len(items), -1), lengths)
        conditions = np.repeat(list(batch), list(map(len, batch.values())))
        return {name: everything.take(conditions == name) for name in batch}
