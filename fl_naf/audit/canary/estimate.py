"""From the canaries' cosines with a model's change to an empirical ε (Andrew et al., 2023).

A score is a cosine times the root of the dimension, so a canary that took no part scores N(0, 1).
The planted canaries' mean score is read as the shift of a Gaussian mechanism. The paper's code
also fits their variance. That is left at 1 here: at a small δ, the sampling error of a fitted
variance alone can carry an honest run's estimate past its proved ε.
"""

import math

import numpy as np
from scipy import optimize, special, stats

from fl_naf.audit.canary.evidence import Finding

CONFIDENCE = 0.999


def gaussian_delta(shift: float, epsilon: float) -> float:
    """δ at `epsilon` between N(shift, 1) and N(0, 1), for a positive `shift`."""
    edge = epsilon / shift
    beyond_null = epsilon + special.log_ndtr(-shift / 2 - edge)
    return float(special.ndtr(shift / 2 - edge) - math.exp(beyond_null))


def gaussian_epsilon(shift: float, delta: float) -> float:
    """ε at `delta` between N(shift, 1) and N(0, 1). A shift that is not positive gives 0."""
    if shift <= 0 or gaussian_delta(shift, 0) <= delta:
        return 0.0
    beyond = shift * (shift / 2 + abs(special.ndtri(delta)) + 1)
    return optimize.brentq(lambda epsilon: gaussian_delta(shift, epsilon) - delta, 0, beyond)


def gaussian_shift(epsilon: float, delta: float) -> float:
    """The largest shift that (`epsilon`, `delta`) allows."""
    beyond = 20 + 2 * math.sqrt(epsilon)
    return optimize.brentq(lambda shift: gaussian_delta(shift, epsilon) - delta, 1e-300, beyond)


def margin(scores: np.ndarray) -> float:
    """How far the true mean may lie below that of `scores`, at `CONFIDENCE` (Student's t)."""
    return float(stats.t.ppf(CONFIDENCE, len(scores) - 1) * stats.sem(scores))


def empirical_epsilon(scores: np.ndarray, delta: float) -> tuple[float, float]:
    """The estimate of ε, and its lower limit at `CONFIDENCE`."""
    mean = float(scores.mean())
    return gaussian_epsilon(mean, delta), gaussian_epsilon(mean - margin(scores), delta)


def attack(scores: np.ndarray, epsilon: float, delta: float) -> Finding:
    """Test that the canaries show no more than (`epsilon`, `delta`) allows."""
    test = stats.ttest_1samp(scores, gaussian_shift(epsilon, delta), alternative="greater")
    found, low = empirical_epsilon(scores, delta)
    text = f"empirical ε {found:.2f}, with a lower limit of {math.floor(100 * low) / 100:.2f}"
    return Finding(float(test.pvalue), text, f"{text}: above the proved ε")
