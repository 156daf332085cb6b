"""How a command ends: the details if they were asked for, the verdict, and the main table."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fl_naf.paths import RunPaths
from fl_naf.progress import say

if TYPE_CHECKING:
    from fl_naf.report import Row
    from fl_naf.runs import Run
    from fl_naf.runs.sweep import Sweep

Details = Annotated[bool, Option("--details", help="Print every row and table.")]


def print_run(run: Run, details: bool, tokens: int = 1000, k_max: float | None = None) -> None:
    """End with a run's answer."""
    from fl_naf.report.answer import answer
    from fl_naf.report.writing import find

    found = answer(findings := find(run, tokens, k_max))
    verdict = [found.headline, *found.paragraphs * details, found.evidence]
    print_ending(
        run.path, findings.rows, verdict, details, [found.best.row.name] if found.best else []
    )


def print_sweep(sweep: Sweep, details: bool) -> None:
    """End with a sweep's best values, and what it spent."""
    from fl_naf.report.sweep import SweepFindings, cost

    findings = SweepFindings.read(sweep)
    print_ending(sweep.path, findings.rows, [*findings.verdict(), cost(sweep)], details)


def print_ending(
    folder: Path | None,
    rows: Sequence[Row],
    verdict: Sequence[str],
    details: bool,
    keep: Collection[str] = (),
) -> None:
    """Say where the page is, and print the rest. The rows named in `keep` are never left out."""
    from fl_naf.report import render
    from fl_naf.report.formats import WIDTH, as_text
    from fl_naf.report.main_table import main_table
    from fl_naf.report.wording import printable

    where = f"The report is {RunPaths(folder).report}." if folder else "--out DIR writes a page."
    say(where + " --details prints every table." * (not details) + "\n")
    paragraphs = "\n".join(textwrap.fill(printable(text), WIDTH) for text in verdict if text)
    main = "\n".join(as_text(main_table(rows, keep=keep)))
    print(*filter(None, [render(rows).rstrip() if details else "", paragraphs, main]), sep="\n\n")
