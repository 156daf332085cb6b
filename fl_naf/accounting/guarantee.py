"""What a DP training promises, as near access-freeness."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Protocol

import numpy as np

from fl_naf.errors import InputError, check_count, check_number


class Mechanism(Protocol):
    """What is known about a training beyond one (ε, δ)."""

    def renyi(self, order: int) -> float | None:
        """An upper bound on the Rényi divergence from the safe model, if one follows."""

    def event_bound(self, log_p0: float) -> float:
        """An upper bound on the probability of an event that the safe model gives e^`log_p0`."""


@dataclass(frozen=True)
class Guarantee:
    """Upper bounds, in nats, on how far a model's output is from the safe model's.

    The safe model is the same training, under the same plan, without the `group` units that hold
    a work. Both sides are averaged over the randomness of training. The bounds cover all prompts,
    lengths and numbers of generations together.

    Attributes
    ----------
    epsilon, delta
        Differential privacy for adding or removing those units.
    k_max
        Every event has ``p(E) ≤ exp(k_max)·safe(E) + delta``. Never above `epsilon`.
    k_kl
        ``KL(p‖safe)``, or None if no bound follows from what is known.
    accountant
        What gave `epsilon`: "pld", "rdp", "exact", or "given" for a stated ε.
    group
        How many units hold the work.
    """

    epsilon: float
    delta: float
    k_max: float
    k_kl: float | None
    accountant: str
    group: int
    _mechanism: Mechanism = field(repr=False, compare=False)

    def renyi(self, order: int) -> float | None:
        """The Rényi divergence of a whole `order` from the safe model, or None if none follows."""
        return self._mechanism.renyi(check_count("order", order, at_least=2))

    def event_bound(self, p0: float | Decimal) -> float:
        """The most probability an event can have, if the safe model gives it at most `p0`.

        Give a `p0` that is too small for a float as a `Decimal`. The bound is 0 only if `p0` is.
        """
        return max(self._event_bound(_log_probability(p0)), float(p0))

    def checkpoint_bound(self, p0: float | Decimal, threshold: float) -> float:
        """The most chance that training yields weights giving an event more than `threshold`.

        The prompt and the event are fixed before training, and the safe model gives the event at
        most `p0`. This is all that follows for one released checkpoint: it has no k of its own.
        """
        threshold = check_number("threshold", threshold, above=0, at_most=1)
        return self._event_bound(min(0.0, _log_probability(p0) - math.log(threshold)))

    def _event_bound(self, log_p0: float) -> float:
        bound = max(math.exp(log_p0), min(1.0, self._mechanism.event_bound(log_p0)))
        return above_zero(bound) if log_p0 > -math.inf else bound


def above_zero(bound: float) -> float:
    """A bound on something positive, rounded up to the least normal float if it underflowed."""
    return max(bound, sys.float_info.min)


def _log_probability(p0: float | Decimal) -> float:
    if isinstance(p0, Decimal) and p0.is_finite() and 0 <= p0 <= 1:
        return float(p0.ln())
    p0 = check_number("p0", p0, at_least=0, at_most=1)
    return math.log(p0) if p0 else -math.inf


def hoelder_bound(log_p0: float, orders: Sequence[float], divergences: np.ndarray) -> float:
    """The least ``(e^D·p0)^(1 - 1/a)`` over Rényi divergences D of orders a, and at most 1."""
    if log_p0 == -math.inf:
        return 0.0 if np.isfinite(divergences).any() else 1.0
    exponents = (divergences + log_p0) * (1 - 1 / np.asarray(orders))
    return math.exp(min(0.0, exponents.min()))


def break_even_tokens(k: float, k_per_token: float) -> float:
    """How many generated tokens it takes for a cost of `k_per_token` each to pass a fixed `k`.

    Give both in one divergence, with `k_per_token` measured along generated text. The result is a
    whole number, or infinite if the cost never passes `k`. It is an estimate, not a bound, and in
    max divergence only indicative: it sets a typical text against a bound that holds up to δ.
    """
    for name, value in (("k", k), ("k_per_token", k_per_token)):
        if not value >= 0:
            raise InputError(f"{name} must be a number of at least 0, not {value!r}.")
    if k_per_token == 0 or math.isinf(k) or math.isinf(k / k_per_token):
        return math.inf
    return math.floor(k / k_per_token) + 1
