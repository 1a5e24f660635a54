"""Builds a real GPT-2 or Llama from weights that were set by code and not by training.

`tomlens/planted` uses this to make its *planted* models: small models whose mechanism is known, so
that a method's findings can be checked against it. Each gets a tokenizer for its own few words, and
is loaded like any other model.
"""

from collections.abc import Iterable, Mapping
from tempfile import TemporaryDirectory

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    LlamaConfig,
    PretrainedConfig,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging

from tomlens.engine.model.loading import load_model
from tomlens.engine.model.view import Model

START, END = "<s>", "</s>"
Weights = Mapping[str, np.ndarray]


def make_vocabulary(words: Iterable[str]) -> dict[str, int]:
    """Return a vocabulary with a token for each word, both with and without a space before it.

    Any other text is spelt out in bytes.
    """
    forms = [spell(form) for word in sorted(set(words)) for form in (word, f" {word}")]
    tokens = dict.fromkeys([START, END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *forms])
    return {token: number for number, token in enumerate(tokens)}


def spell(word: str) -> str:
    """Return a word as a byte-level vocabulary writes it, with "Ġ" for a space."""
    return word.replace(" ", "Ġ")


def build_gpt2(
    name: str, weights: Weights, n_heads: int, vocabulary: dict[str, int], device: str
) -> Model:
    """Return a GPT-2 with ReLU MLPs, from weights that are named as in Hugging Face's."""
    context, width = weights["transformer.wpe.weight"].shape
    config = GPT2Config(
        n_positions=context,
        n_embd=width,
        n_layer=sum(key.endswith("ln_1.weight") for key in weights),
        n_head=n_heads,
        n_inner=len(weights["transformer.h.0.mlp.c_fc.bias"]),
        activation_function="relu",
        **_vocabulary_settings(vocabulary),
    )
    return _build(name, config, weights, vocabulary, device)


def build_llama(
    name: str,
    weights: Weights,
    n_heads: int,
    context: int,
    theta: float,
    vocabulary: dict[str, int],
    device: str,
) -> Model:
    """Return a Llama with ReLU gates, from weights that are named as in Hugging Face's.

    `context` is its longest text, and `theta` the base of its rotary embedding.
    """
    neurons, width = weights["model.layers.0.mlp.gate_proj.weight"].shape
    config = LlamaConfig(
        max_position_embeddings=context,
        hidden_size=width,
        intermediate_size=neurons,
        num_hidden_layers=sum(key.endswith("gate_proj.weight") for key in weights),
        num_attention_heads=n_heads,
        hidden_act="relu",
        rope_parameters={"rope_type": "default", "rope_theta": theta},
        **_vocabulary_settings(vocabulary),
    )
    return _build(name, config, weights, vocabulary, device)


def _vocabulary_settings(vocabulary: dict[str, int]) -> dict[str, int]:
    return {
        "vocab_size": len(vocabulary),
        "tie_word_embeddings": False,
        "bos_token_id": vocabulary[START],
        "eos_token_id": vocabulary[END],
        "pad_token_id": vocabulary[END],
    }


def _build(
    name: str, config: PretrainedConfig, weights: Weights, vocabulary: dict[str, int], device: str
) -> Model:
    """Save the weights and a tokenizer to a temporary folder, and load that as any other model."""
    core = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=START, eos_token=END, pad_token=END
    )
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config)
    tensors = {key: torch.from_numpy(one.astype(np.float32, "C")) for key, one in weights.items()}
    module.load_state_dict(tensors, assign=True)
    # Under torchrun, transformers would save in the first process alone.
    module.should_save_on_this_rank = lambda _: True

    shows_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        # Loading from a folder is the only way that works in both TransformerLens 3.9 and 4.
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            module.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            model = load_model(folder, device=device)
    finally:
        if shows_bars:
            logging.enable_progress_bar()
    model.cfg.model_name = name
    return model
