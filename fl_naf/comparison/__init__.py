"""`fl-naf compare` and `fl-naf sweep` as functions: from text to trained models and the table."""

from fl_naf.comparison.deployment import score_models
from fl_naf.comparison.pipeline import compare, train
from fl_naf.comparison.removal import forget
from fl_naf.comparison.sweeping.pipeline import sweep
from fl_naf.comparison.watching import CurvePoint

__all__ = ["CurvePoint", "compare", "forget", "score_models", "sweep", "train"]
