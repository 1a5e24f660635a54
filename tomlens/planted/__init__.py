"""Small real transformers whose mechanism is known, because code set their weights."""

from tomlens.planted.belief import belief_model

__all__ = ["belief_model"]
