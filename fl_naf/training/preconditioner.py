"""Fixed matrices that change the coordinates in which updates are clipped and noised."""

import hashlib
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fl_naf.errors import InputError
from fl_naf.training.weights import Weights


@dataclass(frozen=True)
class Preconditioner:
    """A square matrix R for the last axis of some of the trained arrays, NumPy's or PyTorch's.

    A unit's update u becomes uR before it is clipped, and the noisy sum s becomes sRᵀ. The first
    is part of making the update and the second is post-processing, so the plan's ε holds for any R
    that owes nothing to a protected unit.
    """

    matrices: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(cls, matrices: Mapping[str, ArrayLike], weights: Weights) -> "Preconditioner":
        """A user's matrices, if they fit `weights`."""
        return cls({key: _checked(key, matrices[key], weights) for key in sorted(matrices)})

    def converted(self, convert: Callable[[str, Any], Any]) -> "Preconditioner":
        """The same, with `convert(key, matrix)` for each matrix: for another type or device."""
        return Preconditioner({key: convert(key, matrix) for key, matrix in self.matrices.items()})

    def before_clipping(self, update: Mapping[str, Any]) -> None:
        """Multiply an update's arrays by R, in place."""
        for key, values in update.items():
            if key in self.matrices:
                values[...] = values @ self.matrices[key]

    def after_noise(self, total: Mapping[str, Any]) -> None:
        """Multiply a sum's arrays by Rᵀ, in place."""
        self.converted(lambda _, matrix: matrix.T).before_clipping(total)

    def digest(self) -> str:
        """A short name that changes with any value. Checkpoints hold it, so it never changes."""
        stream = io.BytesIO()
        for key, matrix in self.matrices.items():
            stream.write(key.encode())
            np.save(stream, np.ascontiguousarray(matrix))
        return hashlib.sha256(stream.getbuffer()).hexdigest()[:12]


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
