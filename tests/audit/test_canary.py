"""The canary audit: its arithmetic, and that it tells a sound DPFedAvg from a broken one."""

import json
import math
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from typer.testing import CliRunner

from fl_naf import InputError
from fl_naf.accounting import PrivacyPlan
from fl_naf.audit.canary import estimate
from fl_naf.audit.canary.run import audit_canary, run_with_canaries
from fl_naf.cli.main import app
from fl_naf.clients import make_client_app
from fl_naf.data import prepare

PLAN = PrivacyPlan(
    population=120, cohort=24, rounds=10, noise_multiplier=0.9, clip_norm=0.5, delta=1e-6
)


def model():
    return torch.nn.Linear(200, 100)


def examples(unit):
    generator = np.random.default_rng(int(unit))
    return generator.standard_normal((4, 200), dtype=np.float32), generator.integers(100, size=4)


def audit(cut_noise=1, load_unit=examples):
    initial = {key: torch.zeros_like(value) for key, value in model().state_dict().items()}
    return run_with_canaries(
        partial(make_client_app, model, load_unit),
        ArrayRecord(initial),
        PLAN,
        canaries=100,
        cut_noise=cut_noise,
        seed=0,
        workers=0,
    )


@pytest.mark.parametrize(
    ("shift", "delta", "epsilon"), [(1, 1e-5, 4.377178096), (0.6, 1e-6, 2.755952143)]
)
def test_the_gaussian_mechanisms_epsilon_and_its_inverse(shift, delta, epsilon):
    assert estimate.gaussian_epsilon(shift, delta) == pytest.approx(epsilon)
    assert estimate.gaussian_shift(epsilon, delta) == pytest.approx(shift)
    assert estimate.gaussian_epsilon(-shift, delta) == 0


def test_the_lower_limit_fails_once_in_a_thousand():
    samples = np.random.default_rng(0).normal(2, 3, (100_000, 30))
    per_deviation = estimate.margin(samples[0]) / samples[0].std(ddof=1)
    lower_limits = samples.mean(axis=1) - per_deviation * samples.std(axis=1, ddof=1)
    assert 70 < np.sum(lower_limits > 2) < 130


def test_an_honest_run_shows_the_expected_signal_and_stays_under_its_epsilon():
    honest = audit()
    assert honest.mean_score == pytest.approx(0.2 * math.sqrt(10) / 0.9, abs=0.3)
    assert 0 < honest.empirical_epsilon_low < honest.empirical_epsilon < honest.proved_epsilon
    assert not honest.exposed
    # The power that it reports for itself is real.
    assert not audit(0.75 * honest.least_exposed_cut).exposed
    assert audit(1.33 * honest.least_exposed_cut).exposed


def test_noise_cut_tenfold_is_exposed():
    cut = audit(10)
    assert cut.exposed
    assert cut.proved_epsilon == PLAN.guarantee().epsilon < cut.empirical_epsilon_low / 3


def test_a_server_that_does_not_clip_is_exposed(monkeypatch):
    monkeypatch.setattr("fl_naf.training.clipping.clip_factor", lambda norm, clip_norm: 1.0)
    assert audit().exposed


def test_other_updates_can_leave_the_audit_no_power():
    assert estimate.least_exposed_cut(2, 9, 0, 2) == 3
    assert estimate.least_exposed_cut(2, 9, 1, 2) is None


def test_a_run_whose_updates_fail_gives_no_verdict():
    with pytest.raises(RuntimeError, match="shows nothing"):
        audit(load_unit=lambda unit: 1 / 0)


@pytest.mark.parametrize(
    "bad",
    [{"canaries": 5}, {"cut_noise": 0.5}, {"epsilon": math.nan}, {"cohort": 2000}, {"model": "x"}],
)
def test_a_bad_option_is_refused_before_any_data_is_read(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        audit_canary("no-such-file", **bad)


@pytest.mark.parametrize(("cut", "status"), [("1", 0), ("10", 1)])
def test_the_command_trains_a_language_model_and_reports(tmp_path, cut, status):
    pairs = [(f"user{n}", f"The cat sat on mat {n % 3}. The dog ran home.") for n in range(30)]
    corpus = prepare(pairs, tmp_path / "corpus")
    arguments = ["audit", "canary", str(corpus.path), "--cut-noise", cut, "--canaries", "30"]
    arguments += ["--cohort", "15", "--rounds", "3", "--workers", "0", "--seed", "0"]
    done = CliRunner().invoke(app, [*arguments, "--json"] if status else arguments)
    assert done.exit_code == status, done.output
    if status:
        result = json.loads(done.stdout)
        assert result["exposed"]
        assert result["plan"]["population"] == 30 + len(corpus.units("train"))
    else:
        assert "proved ε     8.00" in done.stdout
        assert "Consistent" in done.stdout
