"""`Dictionary`: a user's sparse autoencoder, as the engine calls it, and the check that it fits.

A *dictionary* is any object whose `encode` maps activations to *features*, and whose `decode` maps
those back. What that round trip misses is the *error term*. It is always left in place: changing
the features f of an activation x gives x + decode(changed) - decode(f). A *site* is a kind of
activation, such as "resid", and a *hook point* is a site in one layer.
"""

import hashlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tomlens.edits.places import check_dictionary
from tomlens.edits.sites import NEURON, hook_name
from tomlens.engine.model.precision import HALF
from tomlens.engine.model.view import ModelView, SiteLayer
from tomlens.engine.runners.jobs import Item, Positions, Runner
from tomlens.errors import TomlensError

Rows = Float[Tensor, "row unit"]
FeatureRows = Float[Tensor, "row feature"]
# A dictionary that leaves more than this share of the variance unexplained is refused.
_MAX_ERROR = 0.5
# The check reads at most so many prompts.
MAX_PROMPTS = 16


class Dictionary:
    """A user's dictionary for one hook point. Creating it checks its width, with no pass.

    Attributes:
        size: The number of its features.
        name: Its class and size, with a short hash by which a record tells two apart.
    """

    def __init__(self, given: Any, view: ModelView, site: str, layer: int) -> None:
        check_dictionary(given, site)
        self.given, self._view, self.site, self.layer = given, view, site, layer
        is_module = isinstance(given, nn.Module)
        held = given.parameters() if is_module else getattr(given, "__dict__", {}).values()
        weight = next((w for w in held if isinstance(w, Tensor) and w.is_floating_point()), None)
        # In half precision, rounding would swamp the difference between two decodings.
        if is_module and weight is not None and weight.dtype in HALF:
            given, weight = deepcopy(given).float(), weight[:0].float()
        self._model = given
        self._like = torch.zeros(0, device=view.device) if weight is None else weight.detach()
        self._try_out(view.width(site, layer))

    def encode(self, values: Float[Tensor, "*row unit"]) -> Float[Tensor, "*row feature"]:
        """Return the features of these activations."""
        features = self._model.encode(values.flatten(0, -2).to(self._like))
        return features.to(values.device, torch.float32).unflatten(0, values.shape[:-1])

    def change(self, values: Rows, edit: Callable[[FeatureRows], FeatureRows]) -> Rows:
        """Return by how much the activations change if `edit` is applied to their features."""
        # Some dictionaries keep a norm from `encode` for one `decode`, so each is called once.
        own, other = self._model.encode(values.to(self._like).repeat(2, 1)).chunk(2)
        before, after = self._model.decode(torch.cat([own, edit(other).to(own)])).chunk(2)
        return (after - before).to(values)

    def edited(
        self, numbers: Sequence[int], rule: Callable[[Tensor], Tensor], values: Rows
    ) -> Rows:
        """Return the activations after `rule` has changed these features, with a column each."""

        def edit(features: FeatureRows) -> FeatureRows:
            changed = features.clone()
            changed[:, list(numbers)] = rule(features[:, list(numbers)].float()).to(features)
            return changed

        return values + self.change(values, edit)

    def check_features(self, numbers: Sequence[int]) -> None:
        """Raise an error unless the dictionary has these features."""
        if unknown := [number for number in numbers if not 0 <= number < self.size]:
            raise TomlensError(
                f"Unknown feature {unknown[0]}. The dictionary has features 0 to {self.size - 1}."
            )

    def check_fit(
        self, runner: Runner, prompts: Sequence[tuple[Item, Positions]]
    ) -> tuple[float, list[str]]:
        """Refuse a dictionary that reconstructs its hook point badly, and say what may be why.

        Args:
            prompts: Some prompts, each with the positions at which the features will be used.

        Returns:
            The share of the variance that it explains, and any warnings.
        """
        view, some = self._view, prompts[:: max(1, len(prompts) // MAX_PROMPTS)]
        # The first token is left out. It is an attention sink, and far larger than all others.
        items = [Item(item.prompt) for item, _ in some]
        used = [p in positions for item, positions in some for p in range(1, len(item.prompt))]

        def errors(site: str, layers: list[int], centred: bool = False) -> dict[SiteLayer, float]:
            read: dict[int, Tensor] = {}
            runner.read(items, site, layers, read.__setitem__)
            values = torch.cat([read[index][:, 1:] for index in sorted(read)], dim=1).float()
            values = values - values.mean(-1, keepdim=True) if centred else values
            return {(site, n): self._error(x, used) for n, x in zip(layers, values, strict=True)}

        here, key = f"site {self.site!r} in layer {self.layer}", (self.site, self.layer)
        error, centred = (errors(self.site, [self.layer], one)[key] for one in (False, True))
        cause = self._declared_elsewhere()
        if self.site != NEURON and error > 0.05 and centred < min(error / 2, _MAX_ERROR):
            cause = (
                f"It explains {_explained(centred)} once the activations are centred, so it was "
                "probably trained on processed weights. Process this model's too, with "
                "model.enable_compatibility_mode()."
            )
        summary = f"The dictionary explains {_explained(error)} of the variance of {here}."
        if error <= _MAX_ERROR:
            return 1 - error, [f"{summary} {cause}"] if cause else []
        if not cause:
            found: dict[SiteLayer, float] = {}
            for site in [NEURON] if self.site == NEURON else ["resid", "resid_post", "attn", "mlp"]:
                if layers := [n for n in range(view.n_layers) if view.has_site(site, n)]:
                    found |= errors(site, layers)
            site, layer = best = min(found, key=lambda one: round(found[one], 3))
            weights = "unprocessed" if view.is_processed else "processed (centred)"
            cause = (
                f"It explains {_explained(found[best])} at site {site!r} in layer {layer}, so it "
                "was probably trained there. Name that site and layer."
                if found[best] <= _MAX_ERROR
                else f"No other layer or site fits either. It may be for another model, for "
                f"{weights} weights, or for activations that were scaled first."
            )
        raise TomlensError(f"{summary} That is too bad a reconstruction to use. {cause}")

    @torch.no_grad()
    def _error(self, values: Rows, used: list[bool]) -> float:
        """The share of the variance that is left unexplained.

        The error is that of all tokens, or that of the `used` ones if it is smaller. The variance
        is always that of all, since one place in similar prompts hardly varies.
        """
        decoded = self._model.decode(self._model.encode(values.to(self._like))).to(values)
        missed = (decoded - values).square().sum(1)
        error = min(missed.mean(), missed[used].mean()) if any(used) else missed.mean()
        return float((error / values.var(0, correction=0).sum()).nan_to_num(torch.inf))

    def _declared_elsewhere(self) -> str:
        """A sentence on the hook that a SAELens dictionary names as its own, if it is another."""
        metadata = getattr(getattr(self.given, "cfg", None), "metadata", None)
        declared = getattr(metadata, "hook_name", None)
        same = {"resid": ("resid_post", self.layer - 1), "resid_post": ("resid", self.layer + 1)}
        keys = (self.site, self.layer), same.get(self.site, (self.site, self.layer))
        if not declared or declared in [hook_name(*key) for key in keys]:
            return ""
        return f"Its config says that it was trained on {declared}. Name that site and layer."

    @torch.no_grad()
    def _try_out(self, width: int) -> None:
        """Encode and decode some random rows, which shows the dictionary's sizes."""
        generator = torch.Generator("cpu").manual_seed(0)
        rows = torch.randn(3, width, generator=generator, device="cpu").to(self._like)
        wrong = (
            f"The dictionary does not fit site {self.site!r}, whose width is {width} in this model"
        )
        remedy = "Give one that was trained on this model and site."
        try:
            features = self._model.encode(rows)
            if is_table := isinstance(features, Tensor) and features.shape[:-1] == (3,):
                decoded = self._model.decode(features)
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise TomlensError(f"{wrong} ({error}). {remedy}") from error
        if not is_table:
            raise TomlensError(
                "The dictionary's encode must map a [token, unit] tensor to a [token, feature] one."
            )
        if (shape := tuple(getattr(decoded, "shape", ()))) != rows.shape:
            raise TomlensError(f"{wrong}: it decodes 3 tokens to the shape {shape}. {remedy}")
        # The first row again, beside others that are far larger.
        again = self._model.encode(rows * rows.new_tensor([[1], [100], [100]]))[0]
        if (again - features[0]).norm() > 0.01 * features[0].norm():
            raise TomlensError(
                "The dictionary's features for one token depend on the other tokens of a batch, or "
                "on chance. Call its .eval(), or for a BatchTopK give the form with a threshold."
            )
        self.size: int = features.shape[1]
        sample = " ".join(f"{number:.2g}" for number in decoded[0, :8].tolist())
        digest = hashlib.sha256(sample.encode()).hexdigest()[:8]
        self.name = f"{type(self.given).__name__} of {self.size} features, {digest}"


def _explained(error: float) -> str:
    """The share of the variance that is explained, in words."""
    return f"{1 - error:.0%}" if error < 1 else "none"
