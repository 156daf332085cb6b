"""From scores on single tokens to the aggregates that results.json may hold."""

from __future__ import annotations

import math
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from fl_naf.comparison.evaluation.tokens import HIT, K_KL, K_MAX, KNOWN_LOG_PROB, LOG_PROB, Tokens

RESAMPLES = 1000
_BINS = 40
_ROUNDING = 1e-5


class Summariser:
    """Means over tokens, with 95% percentile intervals from resampling the units that wrote them.

    Every model meets the same resamples, so their differences have intervals too.
    """

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        shares = np.full(tokens.units, 1 / tokens.units)
        draws = np.random.default_rng(0).multinomial(tokens.units, shares, RESAMPLES)
        self._draws = draws.astype(np.float64)

    def summary(self, scores: np.ndarray) -> dict[str, Any]:
        """One decoder's figures. k is over the prompts on which it does not abstain."""
        scores = scores.astype(np.float64)
        scored = self._tokens.scored
        found: dict[str, Any] = {}
        for name, values, counted in (
            ("loss", -scores[LOG_PROB], np.ones_like(scored)),
            ("known_loss", -scores[KNOWN_LOG_PROB], scored),
            ("accuracy", scores[HIT], scored),
            ("sampled_accuracy", np.exp(scores[LOG_PROB]), scored),
        ):
            found[name] = stored(values[counted].sum() / max(counted.sum(), 1))
            found[f"{name}_interval"] = self._interval(values, counted)
        found["abstain_rate"] = 0.0
        if len(scores) > K_MAX:
            answered = ~np.isnan(scores[K_MAX])
            found["abstain_rate"] = float((~answered).mean())
            if answered.any():
                for name, k in (("k_max", scores[K_MAX]), ("k_kl", scores[K_KL])):
                    found |= _spread(name, k[answered]) | _histogram(name, k[answered])
        return found

    def loss_gaps(
        self, scores: dict[str, np.ndarray], *, known: bool = False
    ) -> dict[str, dict[str, list[float]]]:
        """`gaps[a][b]` is the interval of a's loss minus b's, for each pair with finite losses."""
        losses = self._losses(scores, known)
        gaps: dict[str, dict[str, list[float]]] = {}
        for first, second in combinations(losses, 2):
            gaps.setdefault(first, {})[second] = _middle(losses[first] - losses[second])
        return gaps

    def gap_share_intervals(
        self, scores: dict[str, np.ndarray], public: str, unprotected: str
    ) -> dict[str, list[float]]:
        """The interval of each decoder's share of the gap between those two models' losses.

        A resample with no gap counts against both ends, so there is no interval once 2.5% have
        none.
        """
        losses = self._losses(scores, False)
        if not losses.keys() >= {public, unprotected}:
            return {}
        gap = losses[public] - losses[unprotected]
        found = {}
        for name, loss in losses.items():
            shares = (losses[public] - loss) / np.where(gap > 0, gap, 1)
            low = np.quantile(np.where(gap > 0, shares, -np.inf), 0.025, method="lower")
            high = np.quantile(np.where(gap > 0, shares, np.inf), 0.975, method="higher")
            if np.isfinite([low, high]).all():
                found[name] = [float(low), float(high)]
        return found

    def _losses(self, scores: dict[str, np.ndarray], known: bool) -> dict[str, np.ndarray]:
        """Each finite loss on every resample: over all targets, or among known words."""
        counted = self._tokens.scored | (not known)
        measure = KNOWN_LOG_PROB if known else LOG_PROB
        if self._tokens.units < 2 or not counted.any():
            return {}
        return {
            name: self._resampled(-values[measure], counted)
            for name, values in scores.items()
            if np.isfinite(values[measure, counted]).all()
        }

    def _interval(self, values: np.ndarray, counted: np.ndarray) -> list[float] | None:
        if self._tokens.units < 2 or not counted.any() or not np.isfinite(values[counted]).all():
            return None
        return _middle(self._resampled(values, counted))

    def _resampled(self, values: np.ndarray, counted: np.ndarray) -> np.ndarray:
        owners, units = self._tokens.owners[counted], self._tokens.units
        totals = self._draws @ np.bincount(owners, values[counted], units)
        counts = self._draws @ np.bincount(owners, minlength=units)
        return totals[counts > 0] / counts[counts > 0]


def pooled_k(samples: list[np.ndarray]) -> dict[str, Any]:
    """The mean, 99th percentile and worst of each k over the samples' scores, if they have it."""
    k = np.hstack(
        [np.zeros((2, 0)), *(scores[K_MAX:] for scores in samples if len(scores) > K_MAX)]
    )
    k_max, k_kl = k[:, ~np.isnan(k[0])]
    return _spread("k_max", k_max) | _spread("k_kl", k_kl) if len(k_max) else {}


def kappa_reversals(
    decoders: dict[str, dict[str, Any]], scores: dict[str, np.ndarray]
) -> list[dict[str, float]]:
    """For neighbouring κ of hard CP-κ, the share of prompts where the lower has the higher k."""
    hard = sorted((d["kappa"], name) for name, d in decoders.items() if d["method"] == "cp-kappa")
    found = []
    for (lower, strict), (higher, lax) in pairwise(hard):
        reversed_ = scores[strict][K_MAX:] > scores[lax][K_MAX:] + _ROUNDING
        by_max, by_kl = reversed_.mean(axis=1).tolist()
        found.append({"lower": lower, "higher": higher, "k_max": by_max, "k_kl": by_kl})
    return found


def stored(value: float) -> float | str:
    """`value` as strict JSON holds it."""
    return float(value) if math.isfinite(value) else "inf"


def _middle(resampled: np.ndarray) -> list[float]:
    return np.quantile(resampled, [0.025, 0.975]).tolist()


def _spread(name: str, k: np.ndarray) -> dict[str, Any]:
    return {
        name: stored(k.mean()),
        f"{name}_p99": stored(np.quantile(k, 0.99, method="higher")),
        f"{name}_worst": stored(k.max()),
    }


def _histogram(name: str, k: np.ndarray) -> dict[str, Any]:
    if not math.isfinite(k.max()):
        return {}
    counts, edges = np.histogram(k, _BINS, range=(0, max(k.max(), 1e-6)))
    return {f"{name}_histogram": {"upper": float(edges[-1]), "counts": counts.tolist()}}
