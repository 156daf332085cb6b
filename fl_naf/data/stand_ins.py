"""A corpus's public units alone, split again so that some play the protected ones."""

from typing import Any

import numpy as np

from fl_naf.data.corpus import Corpus
from fl_naf.errors import InputError
from fl_naf.units import SPLITS, Split, name_hash

_EIGHTHS: tuple[Split, ...] = ("test", *("public",) * 3, *("train",) * 4)
_HIDDEN = len(SPLITS)


class StandIns(Corpus):
    """Half are `train` units, an eighth `test` units, and the rest stay `public`.

    The corpus's own train and test units are in no split, and cannot be read.
    """

    def __init__(self, corpus: Corpus) -> None:
        vars(self).update(vars(corpus))
        self._whole, self._splits = corpus, np.full_like(corpus._splits, _HIDDEN)
        self._splits[corpus._members("public")] = [
            SPLITS.index(_EIGHTHS[name_hash("stand-in", unit) % 8])
            for unit in corpus.units("public")
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIns, (self._whole,)

    def _index(self, unit: str) -> int:
        if self._splits[index := super()._index(unit)] == _HIDDEN:
            raise InputError("A stand-in was asked for, and this unit is protected.")
        return index
