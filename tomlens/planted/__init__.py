"""Small real transformers whose mechanism is known, because code set their weights."""

from tomlens.planted.belief import belief_model
from tomlens.planted.localizer import localizer_model
from tomlens.planted.lookback import lookback_model

__all__ = ["belief_model", "localizer_model", "lookback_model"]
