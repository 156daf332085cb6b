"""Fixed matrices that change the coordinates in which updates are clipped and noised."""

import hashlib
from collections.abc import Mapping

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import ArrayLike

from fl_naf import wire
from fl_naf.errors import InputError
from fl_naf.training.weights import Weights


class Preconditioner:
    """A square matrix R for the last axis of some of the trained arrays.

    A unit's update u becomes uR before it is clipped, and the noisy sum s becomes sRᵀ. The first
    is part of making the update and the second is post-processing, so the plan's ε holds for any R
    that owes nothing to a protected unit.

    Attributes
    ----------
    record
        The matrices, as a host is sent them.
    """

    def __init__(self, matrices: Mapping[str, ArrayLike], weights: Weights) -> None:
        self._spans = weights.spans
        self._matrices = {key: _checked(key, matrices[key], weights) for key in sorted(matrices)}
        self.record = ArrayRecord({key: wire.encode(m) for key, m in self._matrices.items()})

    def __bool__(self) -> bool:
        return bool(self._matrices)

    def before_clipping(self, update: np.ndarray) -> None:
        """Multiply a flat update by R, in place."""
        for key, matrix in self._matrices.items():
            _multiply(update[self._spans[key]], matrix)

    def after_noise(self, total: np.ndarray) -> None:
        """Multiply a flat sum by Rᵀ, in place."""
        for key, matrix in self._matrices.items():
            _multiply(total[self._spans[key]], matrix.T)

    def digest(self) -> str:
        """A short name that changes with any value."""
        parts = (key.encode() + array.data for key, array in self.record.items())
        return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def _multiply(values: np.ndarray, matrix: np.ndarray) -> None:
    values[:] = (values.reshape(-1, len(matrix)) @ matrix).reshape(-1)


def _checked(key: str, given: ArrayLike, weights: Weights) -> np.ndarray:
    if key not in weights.spans:
        raise InputError(f"The preconditioner names {key!r}, which is not a trained array.")
    matrix, last_axis = np.asarray(given), weights.layout[key][0][-1:]
    if matrix.dtype.kind not in "fiu" or matrix.shape != last_axis * 2 or not matrix.ndim:
        raise InputError(
            f"The preconditioner of {key!r} is {matrix.dtype} of shape {matrix.shape}. It must be "
            f"a real square matrix as wide as the last axis of {weights.layout[key][0]}."
        )
    with np.errstate(over="ignore"):
        matrix = matrix.astype(weights.vector.dtype)
    if not np.isfinite(matrix).all():
        raise InputError(f"The preconditioner of {key!r} holds NaN or infinity.")
    return matrix
