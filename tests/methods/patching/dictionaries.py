"""Dictionaries for the tests, which have nothing but `encode` and `decode`."""

import torch

import tomlens
from tests.samples import EQUAL


class Signed:
    """Two features for each of some directions: the positive and the negative part along it."""

    def __init__(self, directions, readers, centre):
        self.rows = torch.cat([directions, -directions])
        self.readers, self.centre = torch.cat([readers, -readers]), centre

    def encode(self, values):
        return ((values - self.centre) @ self.readers.T).relu()

    def decode(self, features):
        return features @ self.rows + self.centre


def principal(model, site, layer, size=12, pairs=EQUAL, centred=False):
    """The site's first principal directions. They leave an error, and are not orthogonal."""
    read = tomlens.activations(model, pairs, site, at="each", layers=layer).values[..., 1:, :]
    rows = torch.tensor(read).flatten(0, -2)
    rows = rows[rows.isfinite().all(1)].to(model.cfg.device)
    rows = rows - rows.mean(1, keepdim=True) if centred else rows
    axes = torch.linalg.svd(rows - rows.mean(0), full_matrices=False).Vh[:size]
    directions = axes + 0.3 * axes.roll(1, 0)
    return Signed(directions, torch.linalg.pinv(directions).T, rows.mean(0))


def planted_dictionary(planted):
    """For the attention output of layer 2. Direction 0 is the relay's, and 1 is the decoy's."""
    model, pair = planted.model, planted.pairs(1)
    heads = torch.tensor(tomlens.activations(model, pair, "head", layers=2).values[0, :, 0])
    weights = model.blocks[2].attn.W_O.detach()
    written = torch.einsum("hd,hdm->hm", (heads[0] - heads[1]).to(weights), weights)
    others = principal(model, "attn", 2, 20, planted.pairs(8)).rows[:20]
    known = written[[planted.heads[-1][1], planted.decoy[1]]]
    rest = others - others @ torch.linalg.pinv(known) @ known
    directions = torch.cat([known, torch.linalg.svd(rest, full_matrices=False).Vh[:10]])
    return Signed(directions, torch.linalg.pinv(directions).T, torch.zeros_like(known[0]))
