"""`fl-naf sweep`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fl_naf.cli.options import TrustCode, numbers
from fl_naf.cli.printing import Details, print_sweep
from fl_naf.cli.training_options import (
    Data,
    Methods,
    Public,
    Repeats,
    Settings,
    TensorBoard,
    key_and_text,
    resumable,
    toml_value,
    typed_value,
    with_settings,
)
from fl_naf.errors import InputError


def sweep(
    out: Annotated[Path, Option(help="The sweep's folder. One in it is resumed, and grows.")],
    data: Data = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,...", help="A key of the config, and the values to try."),
    ] = None,
    protected: Annotated[
        bool,
        Option(
            "--protected",
            help="Train on the protected units, and spend every DP model's ε. By default public "
            "units stand in for them, and nothing is spent.",
        ),
    ] = False,
    public: Public = None,
    epsilon: Annotated[str | None, Option(help="One DP model for each. [2,8,32]")] = None,
    methods: Methods = None,
    repeats: Repeats = None,
    model: Annotated[str | None, Option(help="As for `compare`. [small]")] = None,
    config: Annotated[Path | None, Option(help="A TOML file. Options override it.")] = None,
    settings: Settings = None,
    seed: Annotated[int | None, Option(help="As for `compare`.")] = None,
    runtime: Annotated[str | None, Option(help="local, or flower (Ray). [local]")] = None,
    workers: Annotated[
        int | None, Option(help="Training processes. [one a GPU, or a core]")
    ] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N. [auto]")] = None,
    tensorboard: TensorBoard = False,
    trust_code: TrustCode = False,
    details: Details = False,
) -> None:
    """Try one setting at several values, by default at no cost in ε."""
    options = {
        "public_source": public or None,
        "epsilon": None if epsilon is None else numbers("--epsilon", epsilon),
        "model": model,
        "seed": seed,
        "runtime": runtime,
        "workers": workers,
        "device": device,
        "trust_code": trust_code or None,
    }
    with resumable():
        from fl_naf import comparison
        from fl_naf.runs.sweep import Sweep

        given = with_settings(options, settings, repeats, methods, tensorboard)
        setting, values = _varied(vary or [])
        comparison.sweep(data or None, out, setting, values, config, protected=protected, **given)
    print_sweep(Sweep.open(out), details)


def _varied(texts: list[str]) -> tuple[str | None, list[Any]]:
    """The setting and its values. A value that holds a comma goes in quotes or brackets."""
    pairs = [key_and_text("--vary", text) for text in texts]
    if len(keys := list(dict.fromkeys(key for key, _ in pairs))) > 1:
        raise InputError(f"A sweep varies one setting, not {' and '.join(keys)}. Fix the others.")
    values: list[Any] = []
    for key, text in pairs:
        if listed := toml_value(f"[{text}]"):
            whole = listed[0]  # Brackets round them all are not a value's own.
            values += whole[0] if len(whole) == 1 and isinstance(whole[0], list) else whole
        else:
            values += [typed_value(key, part.strip()) for part in text.strip("[]").split(",")]
    return next(iter(keys), None), values
