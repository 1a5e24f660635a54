import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from transformer_lens import patching

import tomlens

pytestmark = pytest.mark.pretrained

PAIRS = [
    tomlens.Pair(
        "Anna has the box. She opens the", "Anna has the bag. She opens the", "box", "bag"
    ),
    tomlens.Pair(
        "Ben wants some tea. He gets some", "Ben wants some milk. He gets some", "tea", "milk"
    ),
]
PEERS = {
    ("resid", "each"): ("resid_pre", "layer_pos_patch_setter"),
    ("attn", "each"): ("attn_out", "layer_pos_patch_setter"),
    ("mlp", "each"): ("mlp_out", "layer_pos_patch_setter"),
    ("head", "last"): ("z", "layer_pos_head_vector_patch_setter"),
    ("head", "all"): ("z", "layer_head_vector_patch_setter"),
    ("q", "all"): ("q", "layer_head_vector_patch_setter"),
    ("k", "all"): ("k", "layer_head_vector_patch_setter"),
    ("v", "all"): ("v", "layer_head_vector_patch_setter"),
    ("pattern", "all"): ("pattern", "layer_head_pattern_patch_setter"),
}


@pytest.fixture(scope="module")
def model(gpt2, kind):
    return tomlens.load_model("gpt2", hooked=True) if kind == "hooked" else gpt2


@pytest.mark.parametrize(
    ("site", "at"),
    PEERS,
)
@torch.no_grad()
def test_equals_transformer_lens_patching_on_gpt2(model, site, at):
    sweep = tomlens.patch(model, PAIRS, site, at=at, engine="fast")
    clean, corrupt = (model.to_tokens([getattr(p, s) for p in PAIRS]) for s in ("clean", "corrupt"))
    options = torch.tensor(
        [[model.to_single_token(f" {w}") for w in (p.answer, p.foil)] for p in PAIRS]
    )

    def metric(logits):
        picked = logits[:, -1].gather(1, options)
        return (picked[:, 0] - picked[:, 1]).mean()

    # The strongest cells, where an error would show, and a few at random.
    grid = sweep.scores.mean("pair").values
    strongest = np.argsort(-abs(sweep.raw.values).ravel())[:4]
    sample = [*strongest, *np.random.default_rng(0).choice(grid.size, 4)]
    layers, columns = np.unravel_index(sample, grid.shape)
    index = {"layer": layers} | ({"pos": clean.shape[1] - 1} if at == "last" else {})
    name, setter = PEERS[site, at]
    peer = patching.generic_activation_patch(
        model,
        corrupt,
        model.run_with_cache(clean)[1],
        metric,
        getattr(patching, setter),
        name,
        index_df=pd.DataFrame(index | {"column": columns}),
    )
    assert_allclose(grid[layers, columns], peer, atol=1e-4, rtol=0)
    assert abs(sweep.raw).max() > 0.1


def test_the_record_names_the_revision(gpt2):
    record = tomlens.evaluate(gpt2, PAIRS).record
    assert record["model"] == "gpt2"
    assert len(record["revision"]) == 40


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
@pytest.mark.slow
def test_other_trained_models_pass_the_check_and_tokenize_as_to_tokens(name):
    model = tomlens.load_model(name, dtype="float32")
    sweep = tomlens.patch(model, PAIRS, "resid", layers=3, engine="fast")
    assert sweep.scores.sizes["position"] == model.to_tokens(PAIRS[0].clean).shape[1]
