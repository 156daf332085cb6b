"""Runs that 866560f left half-finished end where it would have ended them, whatever the defaults.

`write_format_1.py` gives their settings and says where each was interrupted.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from released_training import summarise_models
from safetensors.numpy import load_file

from fl_naf.comparison import compare, train
from fl_naf.report import read_rows
from fl_naf.runs import Run
from fl_naf.strategies import read_ledgers

STORED = Path(__file__).parent / "format-1" / "unfinished"


@pytest.fixture
def runs(tmp_path):
    with tarfile.open(STORED / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def stored(out):
    return json.loads((out / "run.json").read_text())


def part_like(new, old):
    """`new` without the keys that `old` lacks."""
    return {key: part_like(new[key], old[key]) for key in old} if isinstance(old, dict) else new


def check_ending(out, begun):
    expected, found = load_file(STORED / f"{out.name}.safetensors"), summarise_models(out)
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=0, atol=1e-5, err_msg=key)
    assert part_like(Run.open(out).settings, begun["settings"]) == begun["settings"]
    ledger, plan = read_ledgers(out)["dp-eps8"], begun["models"][-1]["plan"]
    assert {key: getattr(ledger.plan, key) for key in plan} == plan
    assert ledger.releases == plan["rounds"]


def check_report(out):
    rows = {row.name: row for row in read_rows(out / "table.json")}
    assert 7.9 < rows["dp-eps8"].epsilon <= 8
    assert "<table" in (out / "report.html").read_text()


def test_the_command_resumes_a_dp_model_from_out_alone(runs):
    out = runs / "in-dp"
    begun = stored(out)
    assert read_ledgers(out)["dp-eps8"].releases == 2
    command = [sys.executable, "-m", "fl_naf", "compare", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    check_ending(out, begun)
    check_report(out)


def test_a_warm_start_resumes_and_reaches_its_report(runs):
    out = runs / "in-warm-start"
    begun = stored(out)
    compare(None, out)
    check_ending(out, begun)
    check_report(out)


@pytest.mark.parametrize("name", ["before-warm-start", "in-dp"])
def test_a_run_resumes_with_its_data_and_options_named_again(name, runs):
    """The file has moved, so it is read again, and must give the corpus that it gave then."""
    begun = stored(runs / name)
    train(runs / "posts.jsonl", runs / name, seed=5, cohort=4, epsilon=[8])
    check_ending(runs / name, begun)
