"""`fl-naf report`."""

from pathlib import Path
from typing import Annotated

import typer

from fl_naf.cli.options import TrustCode
from fl_naf.cli.printing import Details, print_ending, print_run, print_sweep
from fl_naf.errors import InputError
from fl_naf.paths import RunPaths


def report(
    run: Annotated[
        list[Path],
        typer.Argument(
            help="A folder that `compare`, `sweep` or a strategy wrote. Several go side by side."
        ),
    ],
    tokens: Annotated[
        int, typer.Option(help="How much generated text, in all, the answer is for.")
    ] = 1000,
    k_max: Annotated[
        float | None,
        typer.Option(help="The most k to allow, in nats.  [default: the run's middle epsilon]"),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to evaluate, if that is needed.")] = "cpu",
    trust_code: TrustCode = False,
    out: Annotated[
        Path | None, typer.Option(help="For several runs: where their tables and page go.")
    ] = None,
    details: Details = False,
) -> None:
    """Write a run's tables, figures and report.html again, or set several runs side by side."""
    from fl_naf.report import side_by_side, write_report
    from fl_naf.report.ledgers import is_strategy_folder, ledger_rows, write_ledger_report
    from fl_naf.report.several import differences
    from fl_naf.report.sweep import write_sweep_report
    from fl_naf.report.writing import check_question
    from fl_naf.runs import Run
    from fl_naf.runs.sweep import Sweep

    check_question(tokens, k_max)
    if len(run) == 1 and out is not None:
        raise InputError("--out is for several runs. One run's report goes in its own folder.")
    if len(run) > 1 and k_max is not None:
        raise InputError("--k-max ranks the methods of one run, and several runs are not ranked.")
    for folder in run:
        if not (is_strategy_folder(folder) or RunPaths(folder).sweep.exists()):
            _score_if_needed(folder, device, trust_code)
    if len(run) > 1:
        rows = side_by_side(run, out, tokens=tokens)
        print_ending(out, rows, differences(run), details)
    elif is_strategy_folder(folder):
        write_ledger_report(folder, ledgers := [row for row, _ in ledger_rows(folder)])
        print_ending(folder, ledgers, [], details or all(row.loss is None for row in ledgers))
    elif RunPaths(folder).sweep.exists():
        write_sweep_report(sweep := Sweep.open(folder))
        print_sweep(sweep, details)
    else:
        write_report(opened := Run.open(folder), tokens=tokens, k_max=k_max)
        print_run(opened, details, tokens, k_max)


def _score_if_needed(folder: Path, device: str, trust_code: bool) -> None:
    """Evaluate a run that lacks results, or has grown since they were written."""
    from fl_naf.report.findings import read_results
    from fl_naf.runs import Run

    run = Run.open(folder, trust_code=trust_code)
    try:
        read_results(run)
    except InputError:
        from fl_naf.comparison.evaluation.results import evaluate

        evaluate(run, device=device)
