"""`find_subspace`: the few directions through which an interchange works."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.loop import Piece
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.runners.attribution_patching import require_gradients
from tomlens.engine.runners.jobs import Copy
from tomlens.engine.runners.masked_pass import filtered_logits
from tomlens.engine.runners.metrics import check_finite
from tomlens.errors import TomlensError, check_count, check_number
from tomlens.methods.causal.interchange import Plan
from tomlens.methods.causal.masks import learn_masks, project
from tomlens.methods.causal.results.subspace import Subspace
from tomlens.methods.causal.writes import Write
from tomlens.stories.case import Case, CausalModel
from tomlens.stories.items import group_labels

# A write's number, and a layer.
Key = tuple[int, int]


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
    epochs: int = 1,
    n_basis: int = 500,
    hold: str | Iterable[str] | None = None,
    site: str = "resid_post",
    align: str = "strict",
    only: str | None = "correct",
    n: int | None = None,
    **options: Unpack[RunOptions],
) -> Subspace:
    """Learn a sparse mask over singular vectors on half of the cases, and test it on the others.

    Each write that is not frozen gets a mask in each of its layers. The result sets the masked IIA
    beside that of the full vectors. The other arguments are as in `interchange`.

    Args:
        layers: Each costs a pass with gradients for every training case.
        sparsity: The penalty on each direction that is kept.
        n_basis: The singular vectors are of so many prompts at most, none of them of the test.
    """
    require_gradients("Learning a mask")
    check_number("sparsity", sparsity)
    check_count("epochs", epochs)
    check_count("n_basis", n_basis)
    experiment = Experiment(model, **options)
    plan = Plan(experiment, cases, causal_model, variables, writes, hold, site, layers, align)
    groups = group_labels(plan.trial.cases)
    if sparsity < 0 or any(write.each for write in plan.writes) or len(set(groups)) < 2:
        raise TomlensError("A subspace needs sparsity >= 0, no write with each=True, and 2 groups.")
    kept = plan.trial.filter(only, n)
    ordered = list(dict.fromkeys(groups[index] for index in kept))
    if len(ordered) < 2:
        raise TomlensError("The cases that are kept are of one group, so none can be held out.")
    held_out = set(ordered[len(ordered) // 2 :])
    train, test = ([n for n in kept if (groups[n] in held_out) == side] for side in (False, True))
    others = [n for n, group in enumerate(groups) if group not in held_out and n not in train]
    search = _Search(plan, [*train, *others], n_basis)

    full = plan.run(test)

    def learn_and_test(number: int) -> np.ndarray:
        """The rank of a layer's masks, and then the top token of each test case under them."""
        layer = plan.layers[number]
        masks = search.learn(layer, train, float(sparsity), epochs)
        with torch.no_grad():
            logits = torch.stack([search.logits(layer, n, masks) for n in test])
        check_finite(f"layer {layer}", logits, "a logit")
        return np.array(
            [sum(int(mask.sum()) for mask in masks.values()), *logits.argmax(1).tolist()]
        )

    pieces = [Piece(f"layer {layer}", []) for layer in plan.layers]
    found = np.stack(experiment.loop.map("masks", pieces, learn_and_test, unit="layers"))
    ranks, tops = found[:, 0], found[:, 1:]
    words = full.data["word"].values.astype(object)
    tested = {
        "top": full.data["top"]
        .copy(data=words[full.data["top"].values])
        .drop_vars(["case", "group"]),
        "masked_top": xr.DataArray(plan.trial.words(tops.T), dims=("case", "layer")),
    }
    data = plan.trial.data(test, words[full.data["unpatched"].values], **tested).assign(
        rank=("layer", ranks)
    )
    arguments = {
        "sparsity": float(sparsity),
        "epochs": int(epochs),
        "trained_on": len(train),
        "basis": search.prompts,
    }
    return Subspace(
        data, full.cases, full.record | {"arguments": full.record["arguments"] | arguments}
    ).issue_warnings()


class _Search:
    def __init__(self, plan: Plan, cases: Sequence[int], n_prompts: int) -> None:
        """The bases: right singular vectors of each write's tokens, with no centring."""
        self._plan, self._experiment = plan, plan.trial.experiment
        self._keys = {
            layer: [
                (n, edit.layer)
                for n, edits in enumerate(plan.edits(cases[0], layer))
                for edit in edits
                if not plan.writes[n].frozen
            ]
            for layer in plan.layers
        }
        keys = sorted(set().union(*self._keys.values()))
        layers, prompts = sorted({layer for _, layer in keys}), []
        for index in cases:
            edits = [of_write[0] for of_write in plan.edits(index, plan.layers[0])]
            case = plan.trial.encoded[index]
            prompts.append((case.clean.item, [edit.positions for edit in edits]))
            prompts.append(
                (
                    case.corrupt.item,
                    [e.new.positions if isinstance(e.new, Copy) else () for e in edits],
                )
            )
        prompts, rows = prompts[:n_prompts], defaultdict(list)
        self.prompts = len(prompts)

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
        def target_logit(number: int, masks: Mapping[Key, Tensor]) -> Tensor:
            return self.logits(layer, train[number], masks)[
                self._plan.trial.targets[train[number]][0]
            ]

        sizes = {key: len(self._bases[key]) for key in self._keys[layer]}
        return learn_masks(target_logit, sizes, len(train), sparsity, epochs)

    def logits(self, layer: int, index: int, masks: Mapping[Key, Tensor]) -> Tensor:
        edits = [
            (
                edit,
                partial(project, self._bases[key], masks[key])
                if (key := (n, edit.layer)) in masks
                else None,
            )
            for n, of_write in enumerate(self._plan.edits(index, layer))
            for edit in of_write
        ]
        item, view = self._plan.trial.encoded[index].clean.item, self._experiment.view
        return filtered_logits(view, item, edits)
