"""`find_subspace`: a search for the few directions through which an interchange works.

An *interchange* copies activations from a counterfactual prompt into the original one, and a *case*
is two such prompts. A `Write` names the tokens to overwrite, and a *frozen* one only holds them at
their unpatched values. At each layer, a *mask* is learnt (`masks.py`) that picks which directions
to copy, so that the model gives the answer that the user's causal model predicts. Cases that share
a story form a *group*, which is never split between training and testing.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from tomlens.engine.model.quantized import check_gradients
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.loop import Piece
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.runners.attribution_patching import require_gradients
from tomlens.engine.runners.filtered_pass import filtered_logits
from tomlens.engine.runners.jobs import Copy, Patch
from tomlens.engine.runners.metrics import check_finite
from tomlens.errors import TomlensError, check_count, check_number
from tomlens.methods.causal.masks import learn_masks, project
from tomlens.methods.causal.plan import InterchangePlan
from tomlens.methods.causal.results.interchange import InterchangeArguments
from tomlens.methods.causal.results.subspace import Subspace
from tomlens.methods.causal.writes import Write
from tomlens.stories.case import Case, CausalModel
from tomlens.stories.items import group_labels

# What a mask and its basis belong to: the index of a write, and a layer that it overwrites.
Key = tuple[int, int]
# The defaults of `epochs` and `n_basis`.
EPOCHS, N_BASIS = 1, 500


@public_method(without=["metric"])
def find_subspace(
    model: Model,
    cases: Iterable[Case],
    causal_model: CausalModel,
    variables: str | Iterable[str],
    writes: Write | Iterable[Write],
    *,
    layers: int | Iterable[int],
    sparsity: float = 0.1,
    epochs: int = EPOCHS,
    n_basis: int = N_BASIS,
    hold: str | Iterable[str] | None = None,
    site: str = "resid_post",
    align: str = "strict",
    only: str | None = "correct",
    n: int | None = None,
    **options: Unpack[RunOptions],
) -> Subspace:
    """Find a low-dimensional subspace through which an interchange works.

    Each write that is not frozen gets a sparse mask over singular vectors of its activations, in
    each of its layers. The masks are learnt on half of the cases and tested on the others.

    Args:
        model: The model, as `tomlens.load_model` returns it.
        cases: The cases, each with an original and a counterfactual prompt.
        causal_model: The hypothesis: how the answer follows from a case's inputs.
        variables: The variables that the writes are thought to take from the counterfactual.
        writes: What to overwrite, as one `tomlens.Write` or several.
        layers: The layers to sweep. Each costs a pass with gradients for every training case.
        sparsity: The penalty on each direction that is kept.
        epochs: How often the training cases are gone through.
        n_basis: The most prompts to take the singular vectors from. None of them is a test case.
        hold: As in `interchange`.
        site: As in `interchange`.
        align: As in `interchange`.
        only: As in `interchange`.
        n: How many cases to use, for training and testing together.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        A `Subspace`, with the `.masked_iia` beside the `.iia` of the full vectors, and the `.rank`.

    Examples:
        >>> cases = tomlens.lookbacks.cases(model, "answer_pointer", n=4)
        >>> causal, last = tomlens.lookbacks.causal_model, tomlens.Write("last")
        >>> tomlens.find_subspace(model, cases, causal, "pointer", last, layers=2).iia.item()
        1.0
    """
    require_gradients("Learning a mask")
    check_number("sparsity", sparsity)
    check_count("epochs", epochs)
    check_count("n_basis", n_basis)
    experiment = Experiment(model, **options)
    check_gradients(experiment.view)
    plan = InterchangePlan(
        experiment, cases, causal_model, variables, writes, hold, site, layers, align
    )
    groups = group_labels(plan.scorer.cases)
    if sparsity < 0 or any(write.each for write in plan.writes) or len(set(groups)) < 2:
        raise TomlensError("A subspace needs sparsity >= 0, no write with each=True, and 2 groups.")
    kept = plan.scorer.filter(only, n)
    ordered = list(dict.fromkeys(groups[index] for index in kept))
    if len(ordered) < 2:
        raise TomlensError("The cases that are kept are of one group, so none can be held out.")
    held_out = set(ordered[len(ordered) // 2 :])
    train, test = ([n for n in kept if (groups[n] in held_out) == side] for side in (False, True))
    # The basis may also use cases that were not kept, but none of a held-out group.
    others = [n for n, group in enumerate(groups) if group not in held_out and n not in train]
    search = _MaskSearch(plan, [*train, *others], n_basis)

    full = plan.run(test)

    def learn_and_test(number: int) -> np.ndarray:
        """The rank of a layer's masks, and then the top token of each test case under them."""
        layer = plan.layers[number]
        masks = search.learn(layer, train, float(sparsity), epochs)
        with torch.no_grad():
            logits = torch.stack([search.logits(layer, n, masks) for n in test])
        check_finite(f"layer {layer}", logits, "a logit")
        rank = sum(int(mask.sum()) for mask in masks.values())
        return np.array([rank, *logits.argmax(1).tolist()])

    pieces = [Piece(f"layer {layer}", []) for layer in plan.layers]
    found = np.stack(experiment.loop.map("masks", pieces, learn_and_test, unit="layers"))
    ranks, tops = found[:, 0], found[:, 1:]
    words = full.data["word"].values.astype(object)
    top = full.words.drop_vars(["case", "group"])
    masked = xr.DataArray(plan.scorer.words(tops.T), dims=("case", "layer"))
    data = plan.scorer.data(test, words[full.data["unpatched"].values], top=top, masked_top=masked)
    arguments: InterchangeArguments = {
        **full.record["arguments"],
        "sparsity": float(sparsity),
        "epochs": int(epochs),
        "trained_on": len(train),
        "basis": search.n_prompts,
    }
    record = full.record | {"arguments": arguments}
    return Subspace(data.assign(rank=("layer", ranks)), full.cases, record).issue_warnings()


class _MaskSearch:
    """Learns and applies masks over a basis of the activations that a plan overwrites.

    Creating it runs the model to find the bases: the right singular vectors of the activations at
    each write's tokens, with no centring.
    """

    def __init__(self, plan: InterchangePlan, cases: Sequence[int], max_prompts: int) -> None:
        self._plan, self._experiment = plan, plan.scorer.experiment
        masked = {n for n, write in enumerate(plan.writes) if not write.frozen}
        self._keys = {
            layer: [key for key, _ in self._patches(cases[0], layer) if key[0] in masked]
            for layer in plan.layers
        }
        keys = sorted(set().union(*self._keys.values()))
        # Each prompt, with the positions that each write has in it.
        layers, prompts = sorted({layer for _, layer in keys}), []
        for index in cases:
            patches = [of_write[0] for of_write in plan.patches(index, plan.layers[0])]
            sources = [p.new.positions if isinstance(p.new, Copy) else () for p in patches]
            case = plan.scorer.encoded[index]
            prompts.append((case.clean.item, [patch.positions for patch in patches]))
            prompts.append((case.corrupt.item, sources))
        prompts, rows = prompts[:max_prompts], defaultdict(list)
        self.n_prompts = len(prompts)

        def keep(number: int, values: Tensor) -> None:
            for write, layer in keys:
                picked = values[layers.index(layer), list(prompts[number][1][write])]
                rows[write, layer].append(picked.flatten(1).float().cpu())
            bar.update()

        with self._experiment.loop.bar("basis", len(prompts), "prompts") as bar:
            self._experiment.runner.read([item for item, _ in prompts], plan.site, layers, keep)
        self._bases = {
            key: torch.linalg.svd(torch.cat(rows.pop(key)), full_matrices=False).Vh for key in keys
        }

    def learn(
        self, layer: int, train: Sequence[int], sparsity: float, epochs: int
    ) -> dict[Key, Tensor]:
        """Learn the masks of one swept layer, to raise the logit of the predicted answer."""

        def target_logit(number: int, masks: Mapping[Key, Tensor]) -> Tensor:
            predicted = self._plan.scorer.targets[train[number]][0]
            return self.logits(layer, train[number], masks)[predicted]

        sizes = {key: len(self._bases[key]) for key in self._keys[layer]}
        return learn_masks(target_logit, sizes, len(train), sparsity, epochs)

    def logits(self, layer: int, index: int, masks: Mapping[Key, Tensor]) -> Tensor:
        """A case's final logits when each patch changes only the directions that its mask keeps."""
        filters = {key: partial(project, self._bases[key], mask) for key, mask in masks.items()}
        patches = [(patch, filters.get(key)) for key, patch in self._patches(index, layer)]
        item = self._plan.scorer.encoded[index].clean.item
        return filtered_logits(self._experiment.view, item, patches)

    def _patches(self, index: int, layer: int) -> list[tuple[Key, Patch]]:
        """A case's patches while the sweep is at this layer, each with the key of its mask."""
        by_write = enumerate(self._plan.patches(index, layer))
        return [((n, patch.layer), patch) for n, patches in by_write for patch in patches]
