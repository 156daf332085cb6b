"""`fl-naf report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    run: Annotated[Path, typer.Argument(help="A folder that `fl-naf compare` wrote.")],
    tokens: Annotated[
        int, typer.Option(help="How much generated text, in all, the answer is for.")
    ] = 1000,
    k_max: Annotated[
        float | None,
        typer.Option(help="The most k to allow, in nats.  [default: the run's middle epsilon]"),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to evaluate, if that is needed.")] = "cpu",
) -> None:
    """Write a run's table, figures and report.html again, and print the table."""
    from fl_naf.progress import say
    from fl_naf.report import render, write_report
    from fl_naf.report.writing import check_question
    from fl_naf.runs import Run

    check_question(tokens, k_max)
    opened = Run.open(run)
    if not opened.paths.results.exists():
        from fl_naf.comparison.evaluation.results import evaluate

        evaluate(opened, device=device)
    print(render(write_report(opened, tokens=tokens, k_max=k_max), "text"))
    say(f"The report is {opened.paths.report}")
