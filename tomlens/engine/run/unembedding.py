"""Reads logit differences from the residual stream: the logit lens and direct logit attribution.

This is the arithmetic behind `logit_lens` and `attribute` (`methods/attribution/logits.py`). An
`Item` is a tokenized prompt with a right answer and its *foil*. The logit difference is that of
their first tokens, and a set of answers has the log-sum-exp of its logits. The *output head* is the
final norm and the unembedding, with any *soft cap*: the tanh by which Gemma-2 bounds its logits.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.model.hook_check import sample_tokens, without_hooks
from tomlens.engine.model.output_head import device_of, optional_norm, output_head, soft_capped
from tomlens.engine.model.view import ModelView, SiteLayer
from tomlens.engine.runners.jobs import Item, Values
from tomlens.errors import TomlensError
from tomlens.private_names import submodule

Vector = Float[Tensor, " d_model"]
# A hybrid model has something else in place of attention in some layers, such as a convolution.
# `decompose` lists what that adds under this name.
NO_ATTENTION = "layers with no attention"
# The log-sum-exp of a set's logits is their mean, weighted by probability, plus the entropy of
# the weights. No part of the model writes that, so `decompose` lists it under this name.
SPREAD = "spread over a set of answers"


class Unembedding:
    """A model's output head, as a way to read the answer's lead over the foil from any state.

    Creating it runs one short pass, to check that this head gives the model's real logits.
    """

    def __init__(self, view: ModelView) -> None:
        self.view = view
        view.check_model()
        self._scale = 1.0
        # A model whose output head has other parts can fail here in many ways.
        try:
            self._norm, self._rows, self._bias, self._cap = output_head(view)
            is_right = self._calibrate()
        except (AttributeError, RuntimeError):
            is_right = False
        if not is_right:
            raise TomlensError(
                "This model's logits are not its unembedding of the normed residual stream, so "
                "they cannot be read from the stream. Use patch, which runs the model itself."
            )

    def _calibrate(self) -> bool:
        """Find any factor on the logits, as Cohere has, and return whether they then match."""
        view, states = self.view, list[Tensor]()
        tokens = sample_tokens(view, 32)
        last = "resid_post", view.n_layers - 1
        with (
            view.inference(),
            view.widened(),
            without_hooks(view),
            view.hooked({last: states.append}),
        ):
            real = view.run(view.indices([tokens[:5]]))[0, :, tokens].float()
            ours = self._logits(tokens, states[0].reshape(len(real), -1)).to(real)
        factor = float((real * ours).sum() / ours.square().sum())
        # Rounding grows with the logits' common offset, which no difference between them has.
        spread = (real - real.mean(1, keepdim=True)).norm()
        allowed = 1e-3 * spread + 4 * torch.finfo(view.activation_dtype).eps * real.norm()
        for scale in (1.0, factor):
            if (soft_capped(scale * ours, self._cap) - real).norm() <= allowed:
                self._scale = scale
                return True
        return False

    @torch.no_grad()
    def lens(self, item: Item, resid: Float[Tensor, "*row d_model"]) -> Float[Tensor, " *row"]:
        """Return the logit difference of the answers' first tokens, if the model stopped here."""
        answers, foils = _first_tokens(item)
        logits = soft_capped(self._logits(answers + foils, resid), self._cap)
        return logits[..., : len(answers)].logsumexp(-1) - logits[..., len(answers) :].logsumexp(-1)

    def keys(self) -> list[SiteLayer]:
        """Return the hook points, as (site, layer), that `decompose` needs at the last token."""
        view = self.view
        inner = [(site, layer) for site in ("head", "mlp") for layer in view.layers_with(site)]
        around = [(site, n) for site in ("resid", "resid_post") for n in self._without_heads()]
        return [*dict.fromkeys([("resid", 0), *inner, *around, ("resid_post", view.n_layers - 1)])]

    @torch.no_grad()
    def decompose(self, item: Item, values: Mapping[SiteLayer, Values]) -> dict[str, Tensor]:
        """Split the logit difference into what each head, MLP, bias and the embedding add to it.

        The scale of each norm, and of any soft cap, is held at its value in this run, which makes
        the split linear. So is each answer's share of the probability of its set. A part that has
        layers has all of them, with 0 where a layer lacks it.
        """
        view, layers = self.view, range(self.view.n_layers)
        final = values["resid_post", layers[-1]][0]
        answers, foils = _first_tokens(item)
        rows, bias = self._answer_rows(answers + foils)
        logits = self._logits(answers + foils, final)
        capped = soft_capped(logits, self._cap)
        right, wrong = (side.softmax(0) for side in capped.split([len(answers), len(foils)]))
        # Each logit counts by its share of its set, and by the factor that the soft cap gives it.
        signs = torch.cat([right, -wrong]) * (capped / logits).nan_to_num(1.0)
        # The logit difference is `reader @ final`, plus biases.
        reader, constant = self._through_norm(self._norm, final, signs @ rows)

        def read(site: str, layer: int) -> Tensor:
            found = values.get((site, layer))
            return reader.new_zeros(()) if found is None else found[0].to(reader) @ reader

        parts = {"head": reader.new_zeros(len(layers), view.n_heads)}
        parts["attention biases"] = reader.new_zeros(len(layers))
        for layer in view.layers_with("head"):
            block = view.model.blocks[layer]
            written, added = (x.to(reader) for x in _written(block.attn, values["head", layer][0]))
            # Gemma-2 norms the attention's output.
            norm = optional_norm(block, "ln1_post")
            before, _ = self._through_norm(norm, written.sum(0) + added, reader)
            parts["head"][layer] = written @ before
            parts["attention biases"][layer] = added @ before
        for layer in self._without_heads():
            mixed = read("resid_post", layer) - read("resid", layer) - read("mlp", layer)
            parts.setdefault(NO_ATTENTION, reader.new_zeros(len(layers)))[layer] = mixed
        return parts | {
            "mlp": torch.stack([read("mlp", layer) for layer in layers]),
            "embedding": read("resid", 0),
            "output biases": constant + signs @ bias,
            SPREAD: torch.special.entr(right).sum() - torch.special.entr(wrong).sum(),
        }

    def _without_heads(self) -> list[int]:
        return sorted(set(range(self.view.n_layers)) - set(self.view.layers_with("head")))

    def _answer_rows(
        self, tokens: list[int]
    ) -> tuple[Float[Tensor, "token d_model"], Float[Tensor, " token"]]:
        """Return the unembedding's weights and biases for these tokens, with the model's factor."""
        rows = self._rows[tokens].float()
        bias = rows.new_zeros(len(tokens)) if self._bias is None else self._bias[tokens].float()
        return self._scale * rows, self._scale * bias

    def _logits(self, tokens: list[int], resid: Tensor) -> Float[Tensor, "*row token"]:
        """Return the logits of these tokens for some states, before any soft cap."""
        rows, bias = self._answer_rows(tokens)
        normed = self._norm(resid.to(device_of(self._norm, rows)).reshape(-1, rows.shape[1]))
        return (normed.to(rows) @ rows.T + bias).reshape(*resid.shape[:-1], len(tokens))

    def _through_norm(
        self, norm: Callable[[Tensor], Tensor], at: Vector, reader: Vector
    ) -> tuple[Vector, Tensor]:
        """Pull a direction back through a norm whose scale is held at its value for the state `at`.

        Returns a vector and a constant for which `vector @ x + constant` is `reader @ norm(x)`. The
        norm is measured on test inputs and not inspected, so any layer or RMS norm will do.
        """
        if isinstance(norm, torch.nn.Identity):
            return reader, reader.new_zeros(())
        at = at.to(reader)
        signs = 1 - 2 * (torch.arange(len(at), device=at.device) % 2).to(at)
        # Zeros show the norm's bias, alternating signs its gain, and a constant vector whether it
        # subtracts the mean. They are large, so that the norm's epsilon does not count.
        probes = 256 * torch.stack([0 * signs, signs, torch.ones_like(signs)])
        shift, gained, flat = norm(probes.to(device_of(norm, at), self.view.activation_dtype)).to(
            at
        )
        gain = (gained - shift) * signs
        centres = bool((flat - shift).norm() < 0.5 * gain.norm())
        centred = at - at.mean() if centres else at
        scale = (centred.square().mean() + self.view.cfg.eps).sqrt()
        before = reader * gain / scale
        return before - before.mean() if centres else before, reader @ shift


def _first_tokens(item: Item) -> tuple[list[int], list[int]]:
    """Return the distinct first tokens of the answers, and those of the foils."""
    firsts = [answer[0] for answer in item.answers]
    return sorted(set(firsts[: item.accepted])), sorted(set(firsts[item.accepted :]))


def _written(
    attention: Any, z: Float[Tensor, "head d_head"]
) -> tuple[Float[Tensor, "head d_model"], Vector]:
    """Return what each head writes to the residual stream, and the bias that attention adds."""
    projection = getattr(submodule(attention, "o"), "original_component", None)
    if projection is None:
        return torch.einsum("hd,hdm->hm", z.float(), attention.W_O.float()), attention.b_O
    # Through the layer itself, whose weights may be quantized or adapted: a row for each head.
    alone = torch.cat([torch.block_diag(*z), z.new_zeros(1, z.numel())])
    outputs = projection(alone).float()
    return outputs[:-1] - outputs[-1], outputs[-1]
