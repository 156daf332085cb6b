"""Language models: the LSTM, Hugging Face models, and the protocol that decoding reads them by."""

from fl_naf.models.family import Family, load_family
from fl_naf.models.lstm import PRESETS, Preset, WordLSTM
from fl_naf.models.protocol import Cursor, NextTokenModel
from fl_naf.models.recurrent import CachedLSTM
from fl_naf.models.transformer import CachedTransformer

__all__ = [
    "PRESETS",
    "CachedLSTM",
    "CachedTransformer",
    "Cursor",
    "Family",
    "NextTokenModel",
    "Preset",
    "WordLSTM",
    "load_family",
]
