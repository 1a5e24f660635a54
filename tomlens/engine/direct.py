"""From the residual stream to logit differences: whole, and as a sum of what was written to it."""

from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.adapter import Adapter
from tomlens.engine.edits import Item, Values
from tomlens.engine.fast.parts import device_of, optional_norm, soft_capped, way_out

Vector = Float[Tensor, " d_model"]


class Unembedding:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._norm, self._rows, self._bias, self._cap = way_out(adapter)

    @torch.no_grad()
    def lens(self, item: Item, resid: Float[Tensor, "*row d_model"]) -> Float[Tensor, " *row"]:
        """The difference between the answers' first tokens, if the model stopped here."""
        logits = soft_capped(self._logits(item, resid), self._cap)
        return logits[..., 0] - logits[..., 1]

    def keys(self) -> list[tuple[str, int]]:
        """The values that `decompose` needs, at the last token."""
        last = self.adapter.n_layers - 1
        inner = [(site, layer) for site in ("head", "mlp") for layer in range(last + 1)]
        return [("resid", 0), *inner, ("resid_post", last)]

    @torch.no_grad()
    def decompose(self, item: Item, values: Mapping[tuple[str, int], Values]) -> dict[str, Tensor]:
        """Each norm's scale, and any soft cap's, is held at what it is in this run."""
        adapter, layers = self.adapter, range(self.adapter.n_layers)
        final = values["resid_post", layers[-1]][0]
        rows, bias = self._answer_rows(item)
        logits = self._logits(item, final)
        squeezed = (soft_capped(logits, self._cap) / logits).nan_to_num(1.0)
        signs = squeezed * squeezed.new_tensor([1, -1])
        reader, constant = self._through(self._norm, final, signs @ rows)

        def read(site: str, layer: int) -> Tensor:
            return values[site, layer][0].to(reader) @ reader

        heads, biases = [], []
        for layer in layers:
            block, z = adapter.model.blocks[layer], values["head", layer][0]
            written = torch.einsum("hd,hdm->hm", z.float(), block.attn.W_O.float()).to(reader)
            added = getattr(block.attn, "b_O", None)
            added = torch.zeros_like(reader) if added is None else added.to(reader)
            # Gemma-2 norms the attention's output.
            before, _ = self._through(
                optional_norm(block, "ln1_post"), written.sum(0) + added, reader
            )
            heads.append(written @ before)
            biases.append(added @ before)
        return {
            "head": torch.stack(heads),
            "attention biases": torch.stack(biases),
            "mlp": torch.stack([read("mlp", layer) for layer in layers]),
            "embedding": read("resid", 0),
            "output biases": constant + signs @ bias,
        }

    def _answer_rows(self, item: Item) -> tuple[Float[Tensor, "2 d_model"], Float[Tensor, " 2"]]:
        tokens = [answer[0] for answer in item.answers]
        rows = self._rows[tokens].float()
        return rows, rows.new_zeros(2) if self._bias is None else self._bias[tokens].float()

    def _logits(self, item: Item, resid: Tensor) -> Float[Tensor, "*row 2"]:
        rows, bias = self._answer_rows(item)
        normed = self._norm(resid.to(device_of(self._norm, rows)).reshape(-1, rows.shape[1]))
        return (normed.to(rows) @ rows.T + bias).reshape(*resid.shape[:-1], 2)

    def _through(
        self, norm: Callable[[Tensor], Tensor], at: Vector, reader: Vector
    ) -> tuple[Vector, Tensor]:
        """The vector and constant that read before a norm what `reader` reads after it.

        The norm is measured, not looked into, so that any layer or RMS norm will do.
        """
        if isinstance(norm, torch.nn.Identity):
            return reader, reader.new_zeros(())
        at = at.to(reader)
        signs = 1 - 2 * (torch.arange(len(at), device=at.device) % 2).to(at)
        # Large, so that the norm's epsilon does not count.
        probes = 256 * torch.stack([0 * signs, signs, torch.ones_like(signs)])
        shift, gained, flat = norm(probes.to(device_of(norm, at), self.adapter.dtype)).to(at)
        gain = (gained - shift) * signs
        centres = bool((flat - shift).norm() < 0.5 * gain.norm())
        scale = ((at - centres * at.mean()).square().mean() + self.adapter.cfg.eps).sqrt()
        before = reader * gain / scale
        return before - centres * before.mean(), reader @ shift
