"""Guarantees of models trained elsewhere, against mechanisms that attain them."""

import math
from types import SimpleNamespace

import dp_accounting as dp
import numpy as np
import pytest
from scipy import special, stats

from fl_naf import InputError
from fl_naf.accounting import (
    PrivacyPlan,
    naf_from_dp,
    naf_from_event,
    naf_from_opacus,
    naf_from_zcdp,
)


def sampled(z, q, rounds):
    return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(q, dp.GaussianDpEvent(z)), rounds)


def test_randomized_response_attains_the_pure_bounds():
    got = naf_from_dp(epsilon=0.5, group=3)
    p = special.expit([1.5, -1.5])
    assert (got.k_max, got.delta) == (1.5, 0)
    assert got.k_kl == pytest.approx(stats.entropy(p, p[::-1]))
    assert got.event_bound(p[1]) == pytest.approx(p[0])
    assert got.event_bound(0.9) == pytest.approx(1 - 0.1 * math.exp(-1.5))
    assert got.renyi(3) >= math.log(np.sum(p**3 / p[::-1] ** 2)) / 2


def test_no_kl_follows_from_approximate_dp():
    got = naf_from_dp(epsilon=2, delta=1e-6)
    assert (got.epsilon, got.k_max, got.delta) == (2, 2, 1e-6)
    assert got.k_kl is got.renyi(2) is None
    assert got.event_bound(1e-9) == pytest.approx(math.e**2 * 1e-9 + 1e-6)
    assert got.event_bound(0) == 1e-6


def test_a_groups_delta_grows_until_it_promises_nothing():
    got = naf_from_dp(2, 1e-6, group=3)
    assert (got.k_max, got.delta) == (6, pytest.approx(1e-6 * (1 + math.e**2 + math.e**4)))
    assert naf_from_dp(0, 1e-6, group=3).delta == pytest.approx(3e-6)
    empty = naf_from_dp(8, 1e-6, group=1000)
    assert empty.delta == empty.event_bound(1e-9) == 1


def test_zcdp_covers_the_gaussian_mechanism_that_has_it():
    got = naf_from_zcdp(0.125, 1e-5, group=2)
    assert (got.k_kl, got.renyi(4)) == (0.5, 2)
    assert 4.3772 < got.k_max < 0.5 + 2 * math.sqrt(0.5 * math.log(1e5))
    assert stats.norm.cdf(stats.norm.ppf(1e-9) + 1) < got.event_bound(1e-9) < 1e-5
    assert naf_from_zcdp(0, 1e-5).k_max == 0


@pytest.mark.parametrize("group", [1, 2])
def test_an_event_gives_what_the_same_plan_gives(group):
    plan = PrivacyPlan(
        population=1000, cohort=10, rounds=100, noise_multiplier=1, clip_norm=1, delta=1e-6
    )
    event = dp.ComposedDpEvent([sampled(1, 0.01, 40), dp.NoOpDpEvent(), sampled(1, 0.01, 60)])
    assert naf_from_event(event, 1e-6, group=group) == plan.guarantee(group)


def test_mixed_stages_match_dp_accounting():
    event = dp.ComposedDpEvent([sampled(1, 0.01, 100), sampled(2, 0.1, 30), dp.GaussianDpEvent(9)])
    theirs = dp.pld.PLDAccountant(value_discretization_interval=5e-4).compose(event)
    assert naf_from_event(event, 1e-6).epsilon == pytest.approx(theirs.get_epsilon(1e-6), rel=1e-3)


def test_a_long_noise_schedule_is_charged_a_little_too_much():
    history = [(z, 1.0, 1) for z in np.linspace(30, 20, 500)]
    kl = sum(1 / (2 * z**2) for z, _, _ in history)
    assert kl < naf_from_opacus(SimpleNamespace(history=history), 1e-6).k_kl < 1.02 * kl


def test_other_events_are_priced_by_dp_accounting():
    laplace = naf_from_event(dp.LaplaceDpEvent(2.0), 1e-6)
    assert laplace.k_max == pytest.approx(0.5, abs=1e-3)
    assert 0.5 + math.expm1(-0.5) <= laplace.k_kl < 0.12
    assert naf_from_event(dp.LaplaceDpEvent(2.0), 1e-6, group=2).k_kl is None
    tree = naf_from_event(dp.SingleEpochTreeAggregationDpEvent(2.0, 15), 1e-6)
    assert tree.k_max == pytest.approx(naf_from_zcdp(4 / 8, 1e-6).k_max, rel=1e-3)
    for nothing in (dp.NonPrivateDpEvent(), dp.GaussianDpEvent(0)):
        assert naf_from_event(nothing, 1e-6).k_max == math.inf


def test_an_opacus_accountant_gives_what_opacus_gives():
    from opacus import PrivacyEngine

    with pytest.warns(UserWarning, match="Secure RNG"):
        engine = PrivacyEngine(accountant="prv")
    assert naf_from_opacus(engine, 1e-5).epsilon == 0
    for z in [1.0] * 50 + [1.5] * 30:
        engine.accountant.step(noise_multiplier=z, sample_rate=0.02)
    got = naf_from_opacus(engine.accountant, 1e-5)
    assert got == naf_from_opacus(engine, 1e-5)
    assert got.epsilon == pytest.approx(engine.get_epsilon(1e-5) - 0.01, abs=0.002)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("epsilon", lambda: naf_from_dp(math.nan)),
        ("delta", lambda: naf_from_dp(1, 1)),
        ("group", lambda: naf_from_dp(1, group=0)),
        ("rho", lambda: naf_from_zcdp(-1, 1e-6)),
        ("delta", lambda: naf_from_zcdp(1, 0)),
        ("event", lambda: naf_from_event("gaussian", 1e-6)),
        ("sampling_rate", lambda: naf_from_event(sampled(1, 2, 1), 1e-6)),
        ("cannot price", lambda: naf_from_event(dp.UnsupportedDpEvent(), 1e-6)),
        ("accountant", lambda: naf_from_opacus(object(), 1e-6)),
    ],
)
def test_bad_input_is_refused_by_name(name, call):
    with pytest.raises(InputError, match=name):
        call()
