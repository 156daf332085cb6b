"""`fl-naf compare`."""

from pathlib import Path
from typing import Annotated

import typer

from fl_naf.cli.options import numbers, span_pair
from fl_naf.cli.printing import Details, print_run
from fl_naf.cli.training_options import (
    Data,
    Methods,
    Public,
    Repeats,
    Settings,
    TensorBoard,
    resumable,
    with_settings,
)


def compare(
    out: Annotated[Path, typer.Option(help="The run folder. A run in it is resumed, and grows.")],
    data: Data = None,
    public: Public = None,
    population: Annotated[
        int | None, typer.Option(help="A round number of training units, for DP. [their count]")
    ] = None,
    control: Annotated[
        bool, typer.Option("--control", help="Also measure how much of CP-Δ's k is training noise.")
    ] = False,
    epsilon: Annotated[str | None, typer.Option(help="One DP model for each. [2,8,32]")] = None,
    delta: Annotated[float | None, typer.Option(help="The DP models' δ. [1e-6]")] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="small, lstm-4m, transformer, hf:NAME, hf:NAME,lora=8, or your own as "
            "package.module:function. [small]"
        ),
    ] = None,
    rounds: Annotated[int | None, typer.Option(help="Rounds, for every model.")] = None,
    cohort: Annotated[int | None, typer.Option(help="Units a round, for every model.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="Repeat a run. Whoever guesses it can remove the noise.")
    ] = None,
    runtime: Annotated[str | None, typer.Option(help="local, or flower (Ray). [local]")] = None,
    workers: Annotated[
        int | None, typer.Option(help="Training processes. [one a GPU, or a core]")
    ] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N. [auto]")] = None,
    unit_field: Annotated[str | None, typer.Option(help="As for `prepare`.")] = None,
    text_field: Annotated[str | None, typer.Option(help="As for `prepare`.")] = None,
    encoding: Annotated[str | None, typer.Option(help="As for `prepare`.")] = None,
    vocabulary: Annotated[str | None, typer.Option(help="As for `prepare`.")] = None,
    date_split_test: Annotated[
        bool, typer.Option("--date-split-test", help="As for `prepare`.")
    ] = False,
    one_site: Annotated[bool, typer.Option("--one-site", help="As for `prepare`.")] = False,
    config: Annotated[Path | None, typer.Option(help="A TOML file. Options override it.")] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            help="For your own model: hf:NAME, a tokenizer.json or package.module:name. "
            "[the public units' words]"
        ),
    ] = None,
    span: Annotated[
        list[str] | None,
        typer.Option(metavar="K,GAMMA", help="A row under this span bound. Repeatable. [5,0.05]"),
    ] = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="On resuming, import the code that the run names.")
    ] = False,
    repeats: Repeats = None,
    methods: Methods = None,
    kappa: Annotated[str | None, typer.Option(help="CP-κ's thresholds. [1,3,5,7]")] = None,
    settings: Settings = None,
    tensorboard: TensorBoard = False,
    details: Details = False,
) -> None:
    """Train DP, safe and unprotected models side by side, and print the ε-versus-k table."""
    options = {
        "public_source": public or None,
        "population": population,
        "control": control or None,
        "epsilon": None if epsilon is None else numbers("--epsilon", epsilon),
        "delta": delta,
        "kappa": None if kappa is None else numbers("--kappa", kappa),
        "span": [span_pair(text) for text in span] if span else None,
        "model": model,
        "tokenizer": tokenizer,
        "trust_code": trust_code or None,
        "rounds": rounds,
        "cohort": cohort,
        "seed": seed,
        "runtime": runtime,
        "workers": workers,
        "device": device,
        "unit_field": unit_field,
        "text_field": text_field,
        "encoding": encoding,
        "vocabulary": vocabulary,
        "date_split_test": date_split_test or None,
        "one_site": one_site or None,
    }
    with resumable():
        from fl_naf import comparison
        from fl_naf.runs import Run

        given = with_settings(options, settings, repeats, methods, tensorboard)
        comparison.compare(data or None, out, config, **given)
    print_run(Run.open(out), details)
