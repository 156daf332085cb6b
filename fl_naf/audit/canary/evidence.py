"""Many tests of one claim, joined into one p-value by Bonferroni's inequality."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Finding(NamedTuple):
    """A p-value for one claim, and what to say if the claim stands and if it falls."""

    p_value: float
    if_passed: str
    if_failed: str


class Evidence:
    """Tests of one claim. Each kind gets an equal share of the false alarms, and divides it."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._worst: dict[str, tuple[float, str]] = {}

    def add(
        self, kind: str, p_values: ArrayLike, describe: Callable[..., str], times: int = 1
    ) -> None:
        """Add tests, each the worst of `times`. `describe` takes the indices of one."""
        p_values = np.nan_to_num(p_values, nan=0.0)
        if not p_values.size:
            return
        self._counts[kind] = self._counts.get(kind, 0) + times * p_values.size
        if kind not in self._worst or p_values.min() < self._worst[kind][0]:
            place = np.unravel_index(p_values.argmin(), p_values.shape)
            self._worst[kind] = float(p_values.min()), describe(*place)

    def finding(self, if_passed: str) -> Finding:
        """The joint p-value, with the test that gave it."""
        scaled = [(p * self._counts[kind], text) for kind, (p, text) in self._worst.items()]
        p_value, if_failed = min(scaled, key=lambda pair: pair[0], default=(1.0, ""))
        return Finding(min(p_value * max(len(scaled), 1), 1.0), if_passed, if_failed)


def two_sided(counts: ArrayLike, distribution: Any) -> np.ndarray:
    """The p-values of `counts` under a discrete SciPy `distribution`."""
    return 2 * np.minimum(distribution.cdf(counts), distribution.sf(np.subtract(counts, 1)))
