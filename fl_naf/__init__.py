"""Bound how much a language model's output can owe to any one author."""

from importlib.metadata import version as _version

from fl_naf.errors import InputError
from fl_naf.progress import show_progress

__all__ = ["InputError", "show_progress"]
__version__ = _version("fl-naf")
