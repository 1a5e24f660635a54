"""Word vectors from a sentence encoder, for a baseline that knows only which words are alike.

`embedding_baseline` (`studies/behaviour/study.py`) plays a word game with these vectors in place of
a language model, to show how far word similarity alone gets.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from transformers import AutoModel, AutoTokenizer

from tomlens.errors import TomlensError


class WordEncoder:
    """A sentence encoder from huggingface.co or a folder, used to embed single words."""

    def __init__(self, name: str) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name)
            self._model = AutoModel.from_pretrained(name).eval()
        except (OSError, ValueError):
            raise TomlensError(
                f"Cannot load the encoder {name!r}. Give the name of a sentence encoder on "
                "huggingface.co, or its folder."
            ) from None

    def common_words(self, count: int) -> list[str]:
        """Return the most frequent whole words, which a WordPiece vocabulary lists first."""
        tokens = self._tokenizer.convert_ids_to_tokens(range(len(self._tokenizer)))
        return [t for t in tokens if t.isascii() and t.isalpha() and len(t) > 3][:count]

    @torch.no_grad()
    def __call__(self, words: Sequence[str]) -> Float[np.ndarray, "word unit"]:
        """Return a vector for each word: the sum of its tokens' states, so not of length 1."""
        vectors = []
        for start in range(0, len(words), 512):
            batch = self._tokenizer(words[start : start + 512], padding=True, return_tensors="pt")
            states = self._model(**batch).last_hidden_state
            vectors.append((states * batch["attention_mask"][..., None]).sum(1))
        return torch.cat(vectors).numpy()
