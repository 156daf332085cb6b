"""The five formats: what they keep, how they round, and that names stay text."""

import csv
import io
import json
import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_naf import InputError
from fl_naf.report.formats import read_rows, render, write_tables
from fl_naf.report.rows import Row, with_break_even
from fl_naf.report.wording import round_down, round_up

UTILITY = {"loss": 4.5, "accuracy": 0.2, "sampled_accuracy": 0.08}
MEASURED = {"scope": "token", "status": "measured", "safe_model": "each shard's model", **UTILITY}
SPREAD = dict.fromkeys(
    ["k_max_p99", "k_max_worst", "train_k_max", "train_k_max_p99", "train_k_max_worst"], 0.001234
)
DP = Row(
    "dp-eps8",
    "dp-fedavg",
    epsilon=7.99991,
    delta=1e-6,
    noise_multiplier=0.60266,
    accountant="pld",
    mechanism="Poisson sampling of 100 in 3,000 units, 50 rounds",
    **{"group": 1, "population": 3000, "cohort": 100, "rounds": 50, **UTILITY},
    k_max=7.99991,
    k_kl=0.24401,
    scope="unlimited",
    status="proved-if-seed-secret",
)
ROWS = [
    Row("unprotected", "unprotected", **UTILITY),
    Row("cp-delta-max", "cp-delta-max", k_max=0.4, k_max_per_token=0.3, **MEASURED, **SPREAD),
    Row("cp-delta-kl", "cp-delta-kl", k_kl=0.03, k_kl_per_token=0.02, **MEASURED),
    Row("cp-kappa-smooth-7", "cp-kappa", k_max=math.inf, abstain_rate=0.5, **MEASURED),
    DP,
]
HOSTILE = "=cmd|' /c'!A1\x1b[2J\n<b>[x](y) \\input{/none} $^_&%#~ 名\u202e"


@settings(derandomize=True, deadline=None)
@given(st.floats(0, 1e300), st.integers(1, 6))
def test_a_printed_bound_is_on_the_safe_side_and_close(value, digits):
    low, high = float(round_down(value, digits)), float(round_up(value, digits))
    assert low <= value <= high
    assert high - low <= value * 10 ** (1 - digits) * 1.001 + 1e-320


def test_an_exact_number_is_not_rounded_up():
    assert [round_up(x, 3) for x in (0.1, 8.0, 1e-6, 0, 1200, 0.10001)] == [
        *("0.1", "8", "1e-6", "0", "1200", "0.101")
    ]


def test_stored_tables_read_back(tmp_path):
    write_tables(ROWS, tmp_path)
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".csv", ".md", ".tex"}
    assert read_rows(tmp_path / "table.json") == ROWS
    stored = json.loads((tmp_path / "table.json").read_text())
    assert (stored["format"], stored["rows"][0]["k_max"]) == (1, None)
    assert stored["rows"][3]["k_max"] == "inf"
    lines = list(csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text())))
    assert [line["k_max"] for line in lines] == ["", "0.4", "", "inf", "7.99991"]


def test_numpy_numbers_are_stored_as_numbers():
    row = Row("a", "safe", loss=np.float32(0.5), group=np.int64(2), accuracy=math.nan)
    (stored,) = json.loads(render([row], "json"))["rows"]
    assert (stored["loss"], stored["group"], stored["accuracy"]) == (0.5, 2, None)


@pytest.mark.parametrize("rows", [None, [{"name": "a"}], [{"name": "a", "method": 1}], [3]])
def test_a_damaged_table_is_refused(tmp_path, rows):
    (tmp_path / "table.json").write_text(json.dumps({"format": 1, "rows": rows}))
    with pytest.raises(InputError, match="not a table"):
        read_rows(tmp_path / "table.json")


def test_bits_change_every_k_and_nothing_else(tmp_path):
    (tmp_path / "bits.json").write_text(render(ROWS, "json", bits=True))
    stored = json.loads((tmp_path / "bits.json").read_text())["rows"]
    assert stored[1]["train_k_max"] == pytest.approx(0.001234 / math.log(2))
    assert stored[4]["k_max"] == pytest.approx(7.99991 / math.log(2))
    assert (stored[4]["epsilon"], stored[4]["loss"]) == (7.99991, 4.5)
    assert read_rows(tmp_path / "bits.json")[4].k_max == pytest.approx(7.99991)
    assert "2^k" in render(ROWS, bits=True)


def test_text_fits_a_terminal_and_says_what_each_k_means():
    text = render(with_break_even(ROWS))
    assert max(map(len, text.splitlines())) <= 100
    line = next(line for line in text.splitlines() if line.startswith("dp-eps8"))
    assert line.split()[1:5] == ["8.00", "0.245", "unlimited", "[2]"]
    assert "[2] Proved only while the run's seed is secret and used for no other run" in text
    assert "not a bound" in text
    assert "break-even (indicative)" in text


def test_rows_with_different_settings_are_told_apart():
    text = render([DP, replace(DP, name="long", mechanism="Banded noise")])
    assert "dp-eps8: Poisson sampling of 100 in 3,000 units, 50 rounds" in text
    assert "long: Banded noise" in text


def test_a_table_of_the_first_release_gains_its_caveat():
    rows = read_rows(Path(__file__).parents[1] / "released" / "format-1" / "run" / "table.json")
    assert all("get no protection" in row.caveat for row in rows if row.status)
    assert "under the same plan" in rows[-1].safe_model


def test_break_even_compares_like_divergences_and_only_for_one_unit():
    *others, row, grouped = with_break_even([*ROWS, replace(DP, group=2, break_even_tokens=5)])
    assert (row.break_even_tokens, row.break_even_tokens_kl) == (27, 13)
    assert grouped.break_even_tokens is None
    assert others == ROWS[:-1]
    assert with_break_even([DP]) == [DP]


def test_names_stay_text():
    rows = [replace(DP, name=HOSTILE, safe_model=HOSTILE)]
    for format in ("text", "markdown", "csv", "latex", "json"):
        assert not {"\x1b", "\u202e"} & set(render(rows, format))
    assert next(csv.DictReader(io.StringIO(render(rows, "csv"))))["name"].startswith("'=cmd")
    assert r"=cmd\|' /c'\!A1 \[2J \<b\>\[x](y)" in render(rows, "markdown")
    assert r"\input" not in render(rows, "latex")
    assert json.loads(render(rows, "json"))["rows"][0]["name"] == HOSTILE


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    rows = with_break_even([*ROWS, replace(DP, name="[" + HOSTILE, safe_model=HOSTILE)])
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{preamble}\n{render(rows, 'latex')}\\end{{document}}")
    command = ["pdflatex", "-interaction=batchmode", "-halt-on-error", "-no-shell-escape", "t.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "t.pdf").is_file()
