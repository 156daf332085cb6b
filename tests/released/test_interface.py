"""A program, command line or config file written against 866560f is still understood."""

import json
from pathlib import Path

import pytest
from released_interface import breaks, command_breaks, describe, describe_commands, exported

from fl_naf import InputError
from fl_naf.accounting import PrivacyPlan
from fl_naf.comparison import train
from fl_naf.strategies import DPFedAvg, Roster, SafeModels, ServerOptimizer, UnitFedAvg

RELEASED = json.loads((Path(__file__).parent / "format-1" / "interface.json").read_text())
TABLE = {
    "cohort": 5,
    "rounds": 2,
    "client_lr": 0.1,
    "batch_size": 8,
    "local_epochs": 2,
    "clip_norm": 0.5,
    "server_lr": 1.0,
    "momentum": 0.5,
    "warmup_rounds": 0,
    "decay_share": 0.2,
    "frozen": ["embedding.*"],
}
DP_ONLY = {"clip_quantile": 0.5, "noise_walk": 0.1, "whiten": True}
CONFIG = {
    "model": "lstm-4m",
    "epsilon": [1, 4.5],
    "delta": 1e-7,
    "shards": 3,
    "kappa": [0, 2.5],
    "max_sentences": 8,
    "test_units": 9,
    "warm_start": True,
    "cohort": 5,
    "rounds": 2,
    "frozen": "output.*",
    "unit_field": "by",
    "text_field": "body",
    "encoding": "utf-8",
    "vocabulary": "public",
    "date_split_test": True,
    "one_site": True,
    "seed": 0,
    "runtime": "local",
    "workers": 1,
    "device": "cpu",
    "public": {**TABLE, "optimizer": "adam"},
    "unprotected": {**TABLE, "optimizer": "sgd"},
    "safe": {**TABLE, "optimizer": "momentum"},
    "dp": {**TABLE, **DP_ONLY, "optimizer": "momentum"},
}


@pytest.mark.parametrize("name", [name for name in RELEASED if name.startswith("fl_naf")])
def test_an_exported_name_keeps_its_signature_and_members(name):
    if ".huggingface." in name:
        pytest.importorskip("transformers")
    assert not list(breaks(RELEASED[name], describe(exported(name))))


@pytest.mark.parametrize("command", [name for name in RELEASED if name.startswith("fl-naf")])
def test_a_command_keeps_its_arguments_and_flags(command):
    assert not list(command_breaks(RELEASED[command], describe_commands()[command]))


def test_the_strategies_keep_their_options(tmp_path):
    options = {
        "optimizer": ServerOptimizer(),
        "train_config": {"lr": 0.1},
        "frozen": ["w"],
        "roster": Roster.nodes(),
        "folder": tmp_path,
        "seed": 1,
        "fraction_evaluate": 0.5,
        "client_metrics": True,
    }
    plan = PrivacyPlan(
        population=9, cohort=3, rounds=1, noise_multiplier=1, clip_norm=1, delta=1e-6
    )
    for make in (
        lambda **given: DPFedAvg(plan, **given),
        lambda **given: UnitFedAvg(3, **given),
        lambda **given: SafeModels(cohort=3, **given),
    ):
        assert make(**options).private_log == []
        with pytest.raises(TypeError, match="sede"):
            make(sede=1)


@pytest.mark.parametrize("more", [{}, {"epsilon": 8, "kappa": 3, "model": "small"}])
def test_every_config_key_is_accepted(more, tmp_path):
    """Settings are checked before the data is looked for, so only the data is complained of."""
    absent, config = tmp_path / "absent.jsonl", CONFIG | more
    with pytest.raises(InputError, match=r"absent\.jsonl"):
        train(absent, tmp_path / "run", config)
    with pytest.raises(InputError, match=r"absent\.jsonl"):
        train(absent, tmp_path / "run", **config)
    with pytest.raises(InputError, match="sede"):
        train(absent, tmp_path / "run", config | {"sede": 1})


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1, *, c: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_growth_is_told_from_a_break(changed, compatible):
    found = list(breaks(describe(lambda a, b=1, *, c=2: None), describe(changed)))
    assert (not found) == compatible
