"""The options that `compare` and `sweep` share, and settings typed as KEY=VALUE."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer
from typer import Option

from fl_naf.errors import InputError
from fl_naf.progress import say

Data = Annotated[
    list[str] | None,
    typer.Argument(help="A corpus, or what `prepare` takes. Default: the built-in docstrings."),
]
Public = Annotated[
    list[str] | None,
    Option(
        metavar="SOURCE",
        help="Text that is free to use, for the vocabulary and the warm start. Without it, a "
        "tenth of the data's authors serve, and get no protection.",
    ),
]
Repeats = Annotated[
    int | None, Option(help="Train everything this many times, for intervals over training. [1]")
]
Methods = Annotated[str | None, Option(help="Which models to train. [unprotected,safe,dp]")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any key of the config, as dp.rounds=9. Repeatable."),
]
TensorBoard = Annotated[
    bool, Option("--tensorboard", help="Also write the curves to OUT/tensorboard.")
]


@contextmanager
def resumable() -> Iterator[None]:
    """Say, on Ctrl-C, that nothing is lost."""
    try:
        yield
    except KeyboardInterrupt:
        say("Stopped. The same command resumes the run.")
        raise typer.Exit(1) from None


def with_settings(
    options: dict[str, Any],
    settings: list[str] | None,
    repeats: int | None,
    methods: str | None,
    tensorboard: bool,
) -> dict[str, Any]:
    """The options that were given, and what `--set` adds to them."""
    options = options | {"repeats": repeats, "tensorboard": tensorboard or None}
    options["methods"] = None if methods is None else typed_value("methods", methods.strip())
    given = {key: value for key, value in options.items() if value is not None}
    for text in settings or ():
        key, typed = key_and_text("--set", text)
        if given.setdefault(key, value := typed_value(key, typed)) != value:
            raise InputError(f"{key} is given twice, with two values. Give it once.")
    return given


def key_and_text(option: str, text: str) -> tuple[str, str]:
    """The two sides of KEY=VALUE."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip() and value.strip()):
        raise InputError(f"{option} takes KEY=VALUE, such as dp.clip_norm=0.1, not {text!r}.")
    return key.strip().replace("-", "_"), value.strip()


def typed_value(key: str, text: str) -> Any:
    """The first reading of `text` that the setting takes. Quotes and brackets may be left out."""
    from fl_naf.comparison.config import read_settings

    parts = [_scalar(part.strip()) for part in text.removeprefix("[").removesuffix("]").split(",")]
    readings = [*toml_value(text), *parts[: len(parts) == 1], parts, [parts], text]
    errors = []
    for reading in readings:
        try:
            read_settings(None, {key: reading})
        except InputError as error:
            errors.append(error)
        else:
            return reading
    raise errors[0]


def toml_value(text: str) -> list[Any]:
    """What `text` is in TOML, or nothing."""
    with suppress(tomllib.TOMLDecodeError, RecursionError):
        return [tomllib.loads(f"value = {text}")["value"]]
    return []


def _scalar(text: str) -> Any:
    for read in (int, float):
        with suppress(ValueError):
            return read(text)
    return {"true": True, "false": False}.get(text.lower(), text)
