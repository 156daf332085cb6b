"""Near access-freeness for a model trained elsewhere.

`group` counts that training's own units. For Opacus a unit is one example, so a work cut into 40
examples is a group of 40.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fl_naf.accounting.composition import Composition, rdp_epsilon
from fl_naf.accounting.gaussian import SampledGaussian
from fl_naf.accounting.guarantee import Guarantee, above_zero, hoelder_bound
from fl_naf.errors import InputError, check_count, check_number

if TYPE_CHECKING:
    from dp_accounting import DpEvent

_MOST_STAGES = 32
_REAL_ORDERS = tuple(1 + np.geomspace(0.011, 1e7, 2000))
Stage = tuple[float, float, int]  # Noise multiplier, sampling rate, rounds: Opacus's order.


def naf_from_dp(epsilon: float, delta: float = 0.0, *, group: int = 1) -> Guarantee:
    """The guarantee of an (ε, δ)-DP training; pure DP if `delta` is 0.

    For a group, ε is multiplied and δ grows, up to the empty promise of 1. A KL bound follows
    only from pure DP, so `k_kl` is otherwise None.
    """
    epsilon = check_number("epsilon", epsilon, at_least=0)
    delta = check_number("delta", delta, at_least=0, below=1)
    return _for_group(epsilon, delta, check_count("group", group), "given")


def naf_from_zcdp(rho: float, delta: float, *, group: int = 1) -> Guarantee:
    """The guarantee of a ρ-zCDP training, with the max divergence stated at `delta`."""
    group = check_count("group", group)
    mechanism = _Concentrated(check_number("rho", rho, at_least=0) * group**2)
    delta = check_number("delta", delta, above=0, below=1)
    epsilon = rdp_epsilon(_REAL_ORDERS, mechanism.divergences(), delta)
    return Guarantee(epsilon, delta, epsilon, mechanism.rho, "rdp", group, mechanism)


def naf_from_opacus(accountant: Any, delta: float, *, group: int = 1) -> Guarantee:
    """The guarantee of the steps that an Opacus accountant or `PrivacyEngine` has recorded.

    The steps are accounted afresh, whatever the kind of accountant. They must have used Poisson
    sampling, which is Opacus's default.
    """
    history = getattr(getattr(accountant, "accountant", accountant), "history", None)
    if not isinstance(history, list | tuple) or any(np.shape(step) != (3,) for step in history):
        raise InputError(
            "accountant must be an Opacus accountant, whose `history` lists (noise multiplier, "
            f"sampling rate, steps), not {type(accountant).__name__}."
        )
    return _from_stages(history, delta, group)


def naf_from_event(event: DpEvent, delta: float, *, group: int = 1) -> Guarantee:
    """The guarantee of a training described by a dp-accounting event.

    Compositions of Gaussian and Poisson-sampled Gaussian events get the accounting of a
    `PrivacyPlan`. Any other event is priced by dp-accounting for adding or removing a unit (or,
    failing that, for zeroing it), and extended to a group as `naf_from_dp` does.
    """
    import dp_accounting

    if not isinstance(event, dp_accounting.DpEvent):
        raise InputError(f"event must be a dp_accounting.DpEvent, not {type(event).__name__}.")
    if (stages := gaussian_stages(event)) is not None:
        return _from_stages(stages, delta, group)
    delta = check_number("delta", delta, above=0, below=1)
    group = check_count("group", group)

    relations = dp_accounting.NeighboringRelation
    for relation in (relations.ADD_OR_REMOVE_ONE, relations.REPLACE_SPECIAL):
        bounds, kl, step = {}, None, 1e-3
        rdp = dp_accounting.rdp.RdpAccountant(neighboring_relation=relation)
        if rdp.supports(event):
            bounds["rdp"] = float(rdp.compose(event).get_epsilon(delta))
            kl, step = float(rdp.rdp.min()), max(1e-4, bounds["rdp"] / 2e4)
        pld = dp_accounting.pld.PLDAccountant(relation, min(step, 1))
        if step < 0.01 and delta > 1e-11 and pld.supports(event):
            bounds["pld"] = float(pld.compose(event).get_epsilon(delta))
        if bounds:
            accountant = min(bounds, key=bounds.__getitem__)
            return _for_group(bounds[accountant], delta, group, accountant, kl)
    raise InputError(
        f"dp-accounting cannot price this {type(event).__name__} for adding or removing a unit at "
        f"delta={delta:g}. Work out its (ε, δ) yourself and give that to naf_from_dp."
    )


def gaussian_stages(event: DpEvent) -> list[Stage] | None:
    """`event` as sampled Gaussian stages, or None if it holds anything else."""
    from dp_accounting import dp_event

    match event:
        case dp_event.NoOpDpEvent():
            return []
        case dp_event.GaussianDpEvent():
            return [(event.noise_multiplier, 1.0, 1)]
        case dp_event.PoissonSampledDpEvent(event=dp_event.GaussianDpEvent()):
            return [(event.event.noise_multiplier, event.sampling_probability, 1)]
        case dp_event.SelfComposedDpEvent():
            inner = gaussian_stages(event.event)
            return inner and [(z, rate, rounds * event.count) for z, rate, rounds in inner]
        case dp_event.ComposedDpEvent():
            parts = [gaussian_stages(part) for part in event.events]
            return None if None in parts else [stage for part in parts for stage in part or ()]
    return None


def _from_stages(stages: Iterable[Stage], delta: float, group: int) -> Guarantee:
    delta = check_number("delta", delta, above=0, below=1)
    group = check_count("group", group)
    totals: Counter[tuple[float, float]] = Counter()
    for z, rate, rounds in stages:
        z = check_number("noise_multiplier", z, at_least=0)
        rate = check_number("sampling_rate", rate, at_least=0, at_most=1)
        totals[z, rate] += check_count("rounds", rounds, at_least=0)
    # A long schedule is cut into bands, each charged at its least noise and its highest rate.
    settings = sorted(+totals)
    size = max(1, math.ceil(len(settings) / _MOST_STAGES))
    bands = [settings[start : start + size] for start in range(0, len(settings), size)]
    merged = [
        SampledGaussian(max(q for _, q in band), band[0][0], sum(totals[s] for s in band), group)
        for band in bands
    ]
    return Composition.of(*merged).guarantee(delta, group)


def _for_group(
    epsilon: float, delta: float, group: int, accountant: str, kl: float | None = None
) -> Guarantee:
    k = group * epsilon
    if delta == 0:
        kl = k and above_zero(k * math.tanh(k / 2))
    elif group > 1:
        # δ·(e^(gε) - 1)/(e^ε - 1), in logarithms so that it cannot overflow.
        ratio = math.expm1(-k) / math.expm1(-epsilon) if epsilon else group
        delta = math.exp(min(0.0, math.log(delta * ratio) + (group - 1) * epsilon))
        kl = None
    return Guarantee(k, delta, k, kl, accountant, group, _Stated(k, delta))


@dataclass(frozen=True)
class _Stated:
    """A training of which one (ε, δ) is known."""

    epsilon: float
    delta: float

    def renyi(self, order: int) -> float | None:
        if self.delta:
            return None
        return self.epsilon and above_zero(self.epsilon * min(1, order * self.epsilon / 2))

    def event_bound(self, log_p0: float) -> float:
        if math.isinf(self.epsilon):
            return 1.0
        direct = math.exp(min(0.0, self.epsilon + log_p0))
        shrink = math.exp(-self.epsilon)
        from_complement = -math.expm1(-self.epsilon) + shrink * (math.exp(log_p0) + self.delta)
        return min(direct + self.delta, from_complement)


@dataclass(frozen=True)
class _Concentrated:
    """A training whose Rényi divergence of order a is at most a·rho."""

    rho: float

    def divergences(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.rho * np.array(_REAL_ORDERS)

    def renyi(self, order: int) -> float:
        return self.rho * order

    def event_bound(self, log_p0: float) -> float:
        return hoelder_bound(log_p0, _REAL_ORDERS, self.divergences())
