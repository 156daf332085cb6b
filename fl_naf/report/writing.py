"""Write a run's table, figures and page."""

from __future__ import annotations

from statistics import median_high
from typing import TYPE_CHECKING

from fl_naf.errors import InputError, check_count, check_number
from fl_naf.files import write_atomically
from fl_naf.progress import say
from fl_naf.report.formats import write_tables
from fl_naf.report.rows import Row

if TYPE_CHECKING:
    from fl_naf.runs import Run

_K_MAX_WITHOUT_DP = 8.0
_LARGEST = 1e15


def check_question(tokens: int, k_max: float | None) -> None:
    """Refuse a length or a limit that no report can answer for."""
    if check_count("tokens", tokens) > _LARGEST:
        raise InputError(f"tokens must be at most {_LARGEST:g}, not {tokens}.")
    if k_max is not None:
        check_number("k-max", k_max, at_least=0, at_most=_LARGEST)


def write_report(run: Run, *, tokens: int = 1000, k_max: float | None = None) -> list[Row]:
    """Write `table.{json,csv,md,tex}`, `figures/` and `report.html`, and return the table.

    Nothing under `private/` is read.

    Parameters
    ----------
    run
        A run that has its `results.json`.
    tokens, k_max
        The question that the page opens with: which method loses least over this many generated
        tokens, within this max-divergence k. By default `k_max` is the run's middle ε, or 8.
    """
    from fl_naf.report.figures import NAMES, draw_all
    from fl_naf.report.findings import Findings, read_results
    from fl_naf.report.page import render_page

    check_question(tokens, k_max)
    if k_max is None:
        k_max = median_high(run.config.epsilon or [_K_MAX_WITHOUT_DP])
    findings = Findings(run, read_results(run), tokens, float(k_max))
    say("Writing the report")
    write_tables(findings.rows, run.path)
    pictures = draw_all(findings)
    page = render_page(findings, pictures)
    for name in NAMES:
        for kind in ("png", "svg"):
            path = run.paths.figures / f"{name}.{kind}"
            if name in pictures:
                write_atomically(path, getattr(pictures[name], kind))
            else:
                path.unlink(missing_ok=True)
    write_atomically(run.paths.report, page)
    return findings.rows
