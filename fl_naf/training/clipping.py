"""Clipping, and a round's running sum, to which no unit can add more than the clip norm."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from fl_naf.training.preconditioner import Preconditioner
from fl_naf.training.weights import Weights

# Scaling and storing in float32 may lengthen a vector by a few parts in 2**24.
_ROUNDING_MARGIN = 1 - 2.0**-21
_HOST_ROUNDING = 1 + 1e-5  # A host adds its updates up in float32.
_BLOCK = 1 << 13  # So few values stay in a core's cache, and BLAS starts no threads for them.


def joint_norm(arrays: Iterable[np.ndarray]) -> float:
    """The Euclidean norm of all `arrays` as one vector, squared and summed in float64."""
    total = 0.0
    with np.errstate(all="ignore"):
        for flat in (array.reshape(-1) for array in arrays):
            for start in range(0, flat.size, _BLOCK):
                part = flat[start : start + _BLOCK].astype(np.float64, copy=False)
                total += float(part.dot(part))
    return math.sqrt(total)


def clip_factor(norm: float, clip_norm: float) -> float:
    """What to multiply an update of this finite `norm` by, so that it never exceeds `clip_norm`."""
    limit = clip_norm * _ROUNDING_MARGIN
    return 1.0 if norm <= limit else limit / norm


class ClippedSum:
    """The updates of `sampled` units to `weights`. An unusable one raises, and changes nothing.

    Attributes
    ----------
    total
        The sum of the clipped updates, in float64.
    centred_count
        The sum of +1/2 for each update within the clip norm, and -1/2 for each beyond it.
    failed, reasons
        How many units added zero, and why the first few did.
    empty
        How many units had nothing to learn from.
    repeated
        How many replies came again, and were dropped.
    metrics
        What is to be reported with the round.
    """

    def __init__(
        self, weights: Weights, preconditioner: Preconditioner, clip_norm: float, sampled: int
    ) -> None:
        self._weights, self._preconditioner, self._clip_norm = weights, preconditioner, clip_norm
        self.total, self._update = np.zeros(weights.vector.size), np.empty(weights.vector.size)
        self.sampled, self.failed, self.repeated, self.centred_count = sampled, 0, 0, 0.0
        self.empty = 0
        self.reasons: list[str] = []
        self.metrics: dict[str, float] = {}

    def add_failure(self, reason: str, count: int = 1) -> None:
        """Count units that add zero."""
        self.failed += count
        if len(self.reasons) < 3:
            self.reasons.append(reason if len(reason) < 600 else f"{reason[:200]}…{reason[-400:]}")

    def add_model(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Add one unit's update: its model minus the server's, preconditioned and clipped."""
        self._weights.check(arrays)
        sent, update = self._weights.arrays(), self._weights.split(self._update)
        with np.errstate(over="ignore", invalid="ignore"):
            for key, values in update.items():
                np.subtract(arrays[key], sent[key], out=values, dtype=np.float64)
            self._preconditioner.before_clipping(update)
        norm = joint_norm([self._update])
        if not math.isfinite(norm):
            raise ValueError("the update holds NaN or infinity")
        self._update *= clip_factor(norm, self._clip_norm)
        self.total += self._update
        self.centred_count += 0.5 if norm <= self._clip_norm else -0.5

    def add_clipped(self, arrays: Mapping[str, np.ndarray], added: int, unclipped: int) -> None:
        """Add a host's sum of `added` updates, if clipping could have given it."""
        self._weights.check(arrays)
        totals = self._weights.split(self.total)
        norm = joint_norm(arrays[key] for key in totals)
        limit = added * self._clip_norm * _HOST_ROUNDING if added else 0.0
        if not (math.isfinite(norm) and norm <= limit):
            raise ValueError(f"the sum has norm {norm:g}, and clipping allows {limit:g}")
        for key, total in totals.items():
            total += arrays[key]
        self.centred_count += unclipped - added / 2
