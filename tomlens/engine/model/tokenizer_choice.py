"""Finds the tokenizer of a model that is being loaded, and checks that the two fit together."""

import os
from collections.abc import Iterable
from copy import deepcopy
from os import PathLike
from typing import Any, TypeAlias

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tomlens.errors import TomlensError, warn

GivenTokenizer: TypeAlias = PreTrainedTokenizerBase | str | PathLike[str]
_GIVE_ONE = "Give load_model tokenizer=, with the tokenizer itself, its name or its folder."
# Embeddings are padded to a round size, but never by more than so many rows or this share of them.
_MAX_SPARE_ROWS, _MAX_SPARE_SHARE = 2000, 0.1


def choose_tokenizer(
    given: GivenTokenizer | None, places: Iterable[tuple[str, str | None]] = ()
) -> PreTrainedTokenizerBase:
    """Return a copy of the user's tokenizer, or else the first found, ready for TransformerLens.

    Args:
        given: The argument `tokenizer` of `load_model`.
        places: The names or folders to look in, each with its revision.
    """
    if isinstance(given, str | PathLike):
        tokenizer = _load(os.path.expanduser(given), None)
        if tokenizer is None:
            raise TomlensError(f"Found no tokenizer in {os.fspath(given)!r}. {_GIVE_ONE}")
    elif isinstance(given, PreTrainedTokenizerBase):
        tokenizer = deepcopy(given)  # TransformerLens sets its padding and its special tokens
    elif given is not None:
        raise TomlensError(
            f"tokenizer is a {type(given).__name__}, not a Hugging Face tokenizer. Give one from "
            "AutoTokenizer.from_pretrained, its name or its folder."
        )
    else:
        tokenizer = next(filter(None, (_load(*place) for place in places if place[0])), None)
        if tokenizer is None:
            raise TomlensError(f"Found no tokenizer for this model. {_GIVE_ONE}")
    # Otherwise TransformerLens reads it again from its files, without the user's changes.
    tokenizer.init_kwargs.setdefault("name_or_path", "")
    if tokenizer.bos_token is not None:
        tokenizer.add_bos_token = tokenizer.init_kwargs["add_bos_token"] = True
    return tokenizer


def check_tokenizer(tokenizer: Any, config: Any, is_given: bool) -> None:
    """Raise an error unless a tokenizer can belong to the model with this Hugging Face config.

    One that the user gives may be another model's, and so is checked further than the model's own.
    """
    config = config.get_text_config()
    rows, eos = config.vocab_size, getattr(config, "eos_token_id", None)
    if _is_empty(tokenizer):
        raise TomlensError(f"Found no tokenizer for this model. {_GIVE_ONE}")
    added = tokenizer.added_tokens_decoder
    # Some text-only models list a special token for images, which has no row and is never used.
    used = [number for number, token in added.items() if not token.special]
    used += [tokenizer.vocab_size - 1, tokenizer.bos_token_id or 0, tokenizer.eos_token_id or 0]
    is_small = rows - len(tokenizer) > max(_MAX_SPARE_ROWS, _MAX_SPARE_SHARE * rows)
    if max(used) >= rows or (is_given and is_small):
        raise TomlensError(
            f"The tokenizer does not fit the model: it has {len(tokenizer):,} tokens, and the "
            f"model's embedding has {rows:,}. Give tokenizer= the one that the model was trained "
            "with. If you added tokens, call the model's resize_token_embeddings."
        )
    ends = eos if isinstance(eos, list) else [] if eos is None else [eos]
    if is_given and ends and added.keys().isdisjoint(ends):
        warn(
            f"The tokenizer may be another model's: the model ends a text with token {ends[0]}, "
            "which is no special token of this tokenizer."
        )


def _load(name: str, revision: str | None) -> PreTrainedTokenizerBase | None:
    """Load a tokenizer by name or from a folder, or return None if there is none."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (ImportError, OSError, TypeError, ValueError):
        return None
    return None if _is_empty(tokenizer) else tokenizer


def _is_empty(tokenizer: Any) -> bool:
    """From a folder with no tokenizer, transformers makes one that has only special tokens."""
    return len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1
