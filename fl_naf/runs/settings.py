"""The settings of a comparison: what a config file and the options may say."""

import difflib
import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fl_naf.data import read_text
from fl_naf.errors import InputError

TABLES = ("public", "unprotected", "safe", "dp")
READING = ("unit_field", "text_field", "encoding", "vocabulary", "date_split_test", "one_site")
# These change where the work is done, or what is measured afterwards, but no model.
CHANGEABLE = ("runtime", "workers", "device", "kappa", "test_units")


def _listed(value: object) -> object:
    return list(value) if isinstance(value, list | tuple) else [value]


Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Patterns = Annotated[list[str], BeforeValidator(_listed)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Training(_Strict):
    """How one kind of model is trained. What is None is filled in by `defaults.complete`."""

    cohort: Count | None = None
    rounds: Count | None = None
    client_lr: Positive | None = None
    batch_size: Count = 16
    local_epochs: Count = 1
    clip_norm: Positive | None = None
    optimizer: Literal["sgd", "momentum", "adam"] | None = None
    server_lr: Positive | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    warmup_rounds: Annotated[int, Field(ge=0)] | None = None
    decay_share: Annotated[float, Field(ge=0, le=1)] | None = None
    frozen: Patterns | None = None


class DPTraining(Training):
    """The same for the DP models. Without `server_lr`, each ε gets a rate that suits its noise."""

    clip_quantile: Annotated[float, Field(gt=0, lt=1)] | None = None
    noise_walk: Positive | None = None
    whiten: bool = False


class Settings(_Strict):
    """Everything about a comparison but its data. `docs/compare.md` explains each key."""

    model: str = "small"
    epsilon: Annotated[list[Positive], BeforeValidator(_listed)] = [2.0, 8.0, 32.0]
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-6
    shards: Annotated[int, Field(ge=2)] = 2
    kappa: Annotated[list[Annotated[float, Field(ge=0)]], BeforeValidator(_listed)] = [1, 3, 5, 7]
    max_sentences: Count = 32
    test_units: Count = 400
    warm_start: bool | None = None
    cohort: Count | None = None
    rounds: Count | None = None
    frozen: Patterns | None = None
    unit_field: str | None = None
    text_field: str | None = None
    encoding: str | None = None
    vocabulary: str | None = None
    date_split_test: bool = False
    one_site: bool = False
    seed: Annotated[int, Field(ge=0)] | None = None
    runtime: Literal["local", "flower"] = "local"
    workers: Count | None = None
    device: str = "cpu"
    public: Training = Training()
    unprotected: Training = Training()
    safe: Training = Training()
    dp: DPTraining = DPTraining()


def read_settings(
    config: Mapping[str, Any] | str | PathLike[str] | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings that were given, checked. An override that is not None beats the config."""
    where = ""
    if isinstance(config, str | PathLike):
        where, config = f"{config}: ", _read_toml(Path(config))
    options = {key: value for key, value in overrides.items() if value is not None}
    return merge(_checked(config or {}, where), _checked(options, ""))


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `over` on top, table by table."""
    tables = {name: {**base.get(name, {}), **over.get(name, {})} for name in TABLES}
    return {**base, **over, **tables}


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that shape the models, under dotted names."""
    flat = {key: value for key, value in settings.items() if key not in (*TABLES, *CHANGEABLE)}
    return flat | {f"{t}.{key}": value for t in TABLES for key, value in settings[t].items()}


def _checked(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Validate one layer of settings, and move those that apply to every model into the tables."""
    try:
        settings = Settings.model_validate(dict(given)).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise InputError(where + _explain(error.errors()[0])) from None
    for name in ("epsilon", "kappa"):
        if len({f"{value:g}" for value in settings.get(name, [])}) < len(settings.get(name, [])):
            raise InputError(f"{where}{name} lists one value twice. List each once.")
    for_all = {key: settings.pop(key) for key in ("cohort", "rounds", "frozen") if key in settings}
    return merge(dict.fromkeys(TABLES, for_all), settings)


def _explain(problem: Mapping[str, Any]) -> str:
    path = [part for part in problem["loc"] if isinstance(part, str)]
    name = ".".join(path)
    if problem["type"] != "extra_forbidden":
        wanted = problem["msg"].removeprefix("Input ").replace(" or instance of", " like")
        return f"{name} {wanted}, not {problem['input']!r}."
    known = {"dp": DPTraining}.get(path[0], Training) if len(path) > 1 else Settings
    keys = list(known.model_fields)
    if close := difflib.get_close_matches(path[-1].lower(), keys, 1):
        return f"there is no setting {name!r}. Did you mean {close[0]!r}?"
    return f"there is no setting {name!r}. There are {', '.join(keys)}."


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
