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

ROWS = ":rows"  # After an array's key, it names the scales of that array's rows.


@dataclass(frozen=True)
class Preconditioner:
    """By array, a matrix R for the last axis and a diagonal L for the first: NumPy's or PyTorch's.

    A unit's update u becomes LuR before it is clipped, and the noisy sum s becomes LsRᵀ. The first
    is part of making the update and the second is post-processing, so the plan's ε holds for any L
    and R that owe nothing to a protected unit.

    `matrices` holds R under the array's key, and L's diagonal under that key and `ROWS`, with as
    many axes as the array.
    """

    matrices: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(cls, matrices: Mapping[str, ArrayLike], weights: Weights) -> "Preconditioner":
        """A user's matrices, if they fit `weights`. A diagonal may be a plain vector."""
        return cls({name: _checked(name, matrices[name], weights) for name in sorted(matrices)})

    def converted(self, convert: Callable[[str, Any], Any]) -> "Preconditioner":
        """The same, with `convert(key, matrix)` for each matrix: for another type or device."""
        named = self.matrices.items()
        return Preconditioner({name: convert(name.removesuffix(ROWS), m) for name, m in named})

    def of_rows(self, key: str, rows: np.ndarray) -> "Preconditioner":
        """The same, for an update that holds only these `rows` of the array `key`."""
        named = self.matrices.items()
        return Preconditioner({name: m[rows] if name == key + ROWS else m for name, m in named})

    def before_clipping(self, update: Mapping[str, Any]) -> None:
        """Turn each array u of an update into LuR, in place."""
        for key, values in update.items():
            if key in self.matrices:
                values[...] = self.times_right(key, values)
            self.scale_rows(key, values)

    def after_noise(self, total: Mapping[str, Any]) -> None:
        """Turn each array s of a sum into LsRᵀ, in place."""
        for key, values in total.items():
            self.scale_rows(key, values)
            if key in self.matrices:
                values[...] = values @ self.matrices[key].T

    def times_right(self, key: str, values: Any) -> Any:
        """`values` times R. For an update GᵀX, it is cheaper to multiply X than the update."""
        return values @ self.matrices[key] if key in self.matrices else values

    def scale_rows(self, key: str, values: Any) -> None:
        """Multiply `values` by L, in place."""
        if key + ROWS in self.matrices:
            values *= self.matrices[key + ROWS]

    def digest(self) -> str:
        """A short name that changes with any value. Checkpoints hold it, so it never changes."""
        stream = io.BytesIO()
        for key, matrix in self.matrices.items():
            stream.write(key.encode())
            np.save(stream, np.ascontiguousarray(matrix))
        return hashlib.sha256(stream.getbuffer()).hexdigest()[:12]


def _checked(name: str, given: ArrayLike, weights: Weights) -> np.ndarray:
    key = name.removesuffix(ROWS)
    if key not in weights.spans:
        raise InputError(f"The preconditioner names {key!r}, which is not a trained array.")
    matrix, shape = np.asarray(given), weights.layout[key][0]
    if name == key:
        fitting, wanted = [shape[-1:] * 2], "square matrix as wide as the last axis"
    else:
        fitting = [shape[:1], shape[:1] + (1,) * (len(shape) - 1)]
        wanted = "vector as long as the first axis"
    if matrix.dtype.kind not in "fiu" or matrix.shape not in fitting or not matrix.ndim:
        raise InputError(
            f"The preconditioner of {name!r} is {matrix.dtype} of shape {matrix.shape}. It must be "
            f"a real {wanted} of {shape}."
        )
    with np.errstate(over="ignore"):
        matrix = matrix.astype(weights.vector.dtype).reshape(fitting[-1])
    if not np.isfinite(matrix).all():
        raise InputError(f"The preconditioner of {name!r} holds NaN or infinity.")
    return matrix
