"""The whole comparison: settings and data in, a run folder and the table's rows out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fl_naf.clients.devices import usable_device
from fl_naf.comparison.config import Config, read_settings
from fl_naf.comparison.environment import with_environment
from fl_naf.comparison.evaluation.results import evaluate
from fl_naf.comparison.holding import holding
from fl_naf.comparison.hosts import check_hosts, train_on_hosts
from fl_naf.comparison.opening import open_run
from fl_naf.comparison.training import is_trained
from fl_naf.comparison.watching import Callback, check_watchers, watching
from fl_naf.paths import RunPaths
from fl_naf.report import Rows, write_report
from fl_naf.runs import Run
from fl_naf.runs.caveats import public_caveat
from fl_naf.training.store import Store


def compare(
    data: Any,
    out: str | PathLike[str],
    config: Config = None,
    *,
    grid: Grid | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Rows:
    """Train every model, evaluate every method, write the report, and return the table's rows.

    Parameters
    ----------
    data
        A corpus, or anything that `fl_naf.data.prepare` takes. None is the built-in corpus, or the
        data of the run being resumed.
    out
        The run folder. If it holds a run, that run is resumed, and grows by any ε, method or
        repeat that it lacks.
    config
        A TOML file, or a mapping of the same keys.
    grid
        A ServerApp's grid to train on, whose nodes run `fl_naf.comparison.flower_app:client_app`.
    callback
        Called with a `CurvePoint` after each round of each model. If it raises, the run stops,
        and can be resumed.
    **settings
        Keys of the config, which they override. `model` may also be a function that builds an
        `nn.Module`, and `tokenizer` a tokeniser itself. A key of a table may be given as
        ``dp={"rounds": 9}`` or as ``**{"dp.rounds": 9}``.

    Examples
    --------
    >>> rows = compare("posts.csv", "runs/dp-only", methods="dp", epsilon=[2, 8], repeats=2)
    >>> [(row.name, row.repeats) for row in rows]
    [('public', 2), ('dp-eps2', 2), ('dp-eps8', 2)]
    """
    with _trained(data, Path(out), read_settings(config, settings), grid, callback) as run:
        evaluate(run, device=str(usable_device(run.config.device)))
        return write_report(run)


def train(
    data: Any,
    out: str | PathLike[str],
    config: Config = None,
    *,
    grid: Grid | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """`compare` without the evaluation and the report. Returns the run."""
    with _trained(data, Path(out), read_settings(config, settings), grid, callback) as run:
        return run


@contextmanager
def _trained(
    data: Any, out: Path, given: dict[str, Any], grid: Grid | None, callback: Callback | None
) -> Iterator[Run]:
    """Hold the folder, and yield its run with every model finished."""
    tensorboard = given.pop("tensorboard", False)
    check_hosts(given)
    check_watchers(callback, tensorboard)
    with holding(RunPaths(out).run, lambda: open_run(data, out, given)) as run:
        if caveat := public_caveat(run):
            Store(out).write_notice({"CAVEAT": caveat})
        with watching(out, [run], callback, tensorboard) as watch:
            if not is_trained(run):
                run = replace(run, environments=with_environment(run.environments, run.config))
                run.save()
                train_on_hosts([run], grid, watch)
        yield run
