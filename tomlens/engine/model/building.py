"""A GPT-2 or a Llama from weights that were set by code, loaded as any other model is."""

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


def make_vocabulary(words: Iterable[str]) -> dict[str, int]:
    """Each word is a token, with or without a space before it. Other text is spelt in bytes."""
    forms = [spell(form) for word in sorted(set(words)) for form in (word, f" {word}")]
    tokens = dict.fromkeys([START, END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *forms])
    return {token: number for number, token in enumerate(tokens)}


def spell(word: str) -> str:
    """As a byte-level vocabulary writes a space."""
    return word.replace(" ", "Ġ")


def build_gpt2(
    name: str,
    weights: Mapping[str, np.ndarray],
    n_heads: int,
    vocabulary: dict[str, int],
    device: str,
) -> Model:
    """`weights` are named as in Hugging Face's GPT-2. Its MLPs use ReLU."""
    context, width = weights["transformer.wpe.weight"].shape
    config = GPT2Config(
        vocab_size=len(vocabulary),
        n_positions=context,
        n_embd=width,
        n_layer=sum(key.endswith("ln_1.weight") for key in weights),
        n_head=n_heads,
        n_inner=len(weights["transformer.h.0.mlp.c_fc.bias"]),
        activation_function="relu",
        tie_word_embeddings=False,
        **_special_tokens(vocabulary),
    )
    return _build(name, config, weights, vocabulary, device)


def build_llama(
    name: str,
    weights: Mapping[str, np.ndarray],
    n_heads: int,
    context: int,
    theta: float,
    vocabulary: dict[str, int],
    device: str,
) -> Model:
    """`weights` are named as in Hugging Face's Llama. Its gates use ReLU."""
    neurons, width = weights["model.layers.0.mlp.gate_proj.weight"].shape
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        max_position_embeddings=context,
        hidden_size=width,
        intermediate_size=neurons,
        num_hidden_layers=sum(key.endswith("gate_proj.weight") for key in weights),
        num_attention_heads=n_heads,
        hidden_act="relu",
        rope_parameters={"rope_type": "default", "rope_theta": theta},
        tie_word_embeddings=False,
        **_special_tokens(vocabulary),
    )
    return _build(name, config, weights, vocabulary, device)


def _special_tokens(vocabulary: dict[str, int]) -> dict[str, int]:
    return {
        "bos_token_id": vocabulary[START],
        "eos_token_id": vocabulary[END],
        "pad_token_id": vocabulary[END],
    }


def _build(
    name: str,
    config: PretrainedConfig,
    weights: Mapping[str, np.ndarray],
    vocabulary: dict[str, int],
    device: str,
) -> Model:
    core = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=START, eos_token=END, pad_token=END
    )
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config)
    tensors = {
        key: torch.from_numpy(values.astype(np.float32, "C")) for key, values in weights.items()
    }
    module.load_state_dict(tensors, assign=True)
    # Under torchrun, transformers would save in the first process alone.
    module.should_save_on_this_rank = lambda _: True

    shows_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        # Through a folder, since that is the one way in that TransformerLens 3.9 and 4 share.
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            module.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            model = load_model(folder, device=device)
    finally:
        if shows_bars:
            logging.enable_progress_bar()
    model.cfg.model_name = name
    return model
