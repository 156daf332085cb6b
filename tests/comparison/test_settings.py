from pathlib import Path

import pytest

from fl_naf import InputError
from fl_naf.accounting import PrivacyPlan
from fl_naf.comparison import defaults
from fl_naf.comparison.config import read_settings

CONFIG = 'model = "lstm-4m"\nrounds = 9\n\n[dp]\nrounds = 4\nclip_norm = 1\n'


def test_a_table_beats_the_top_level_and_an_option_beats_both():
    config = {"rounds": 9, "cohort": 5, "dp": {"rounds": 4, "cohort": 50}}
    settings = read_settings(config, {"cohort": 7, "seed": None})
    assert settings["dp"] == {"rounds": 4, "cohort": 7}
    assert settings["safe"] == {"rounds": 9, "cohort": 7}
    assert "seed" not in settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_reads_the_same_however_it_was_saved(encoding, tmp_path):
    file = tmp_path / "config.toml"
    file.write_bytes(f"# café\n{CONFIG}".replace("\n", "\r\n").encode(encoding))
    settings = read_settings(file, {})
    assert (settings["model"], settings["dp"]) == ("lstm-4m", {"rounds": 4, "clip_norm": 1.0})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("epsilom = 3", "no setting 'epsilom'. Did you mean 'epsilon'"),
        ("[dp]\nclip-norm = 1", "'dp.clip-norm'. Did you mean 'clip_norm'"),
        ("[DP]\nrounds = 1", "Did you mean 'dp'"),
        ("[safe]\nclip_quantile = 0.5", "no setting 'safe.clip_quantile'"),
        ("[dp]\nepsilon = 2", "no setting 'dp.epsilon'"),
        ('rounds = "9"', "rounds should be a valid integer"),
        ("rounds = true", "rounds should be a valid integer"),
        ("delta = inf", "delta should be a finite number"),
        ("dp = 3", "dp should be"),
        ("delta = 0,5", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_config_is_named(text, named, tmp_path):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=rf"config\.toml.*{named}"):
        read_settings(tmp_path / "config.toml", {})


def test_the_default_rate_keeps_the_walk_the_same_whatever_the_noise():
    settings = defaults.complete({"dp": {"momentum": 0.9, "optimizer": "momentum"}}, 2000)
    shared = {"population": 16_000, "cohort": 100, "rounds": 100, "clip_norm": 0.3, "delta": 1e-6}
    quiet, loud = (PrivacyPlan(noise_multiplier=z, **shared) for z in (1, 4))
    assert defaults.noise_walk(quiet, settings.dp, 2) == pytest.approx(2 / 0.1 * 0.3 / 100 * 10)
    rates = [defaults.dp_server_lr(plan, settings) for plan in (quiet, loud)]
    assert rates[0] == pytest.approx(4 * rates[1], rel=0.01)


def test_the_shipped_configs_are_valid():
    root = Path(__file__).parents[2] / "experiments"
    files = [*root.glob("configs/*.toml"), *root.glob("study/configs/lstm-*.toml")]
    assert len(files) >= 3
    for file in files:
        assert defaults.complete(read_settings(file, {}), 2000).dp.rounds


@pytest.mark.parametrize(
    ("given", "public_units", "whitened"),
    [
        ({}, 750, True),
        ({}, 135, False),
        ({"public": {"rounds": 400}}, 135, False),
        ({"public": {"rounds": 3}}, 2000, False),
        ({"warm_start": False}, 2000, False),
        ({"model": "lstm-4m"}, 2000, False),
        ({"dp": {"whiten": False}}, 2000, False),
        ({"dp": {"whiten": True}}, 135, True),
    ],
)
def test_whitening_is_the_default_only_after_a_strong_warm_start(given, public_units, whitened):
    assert defaults.complete(given, public_units).dp.whiten == whitened
