"""The whole sweep: a setting and its values in, one table and figure out."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from fl_naf import progress
from fl_naf.clients.devices import usable_device
from fl_naf.comparison.config import Config, read_settings
from fl_naf.comparison.environment import with_environment
from fl_naf.comparison.holding import holding
from fl_naf.comparison.hosts import check_hosts, train_on_hosts
from fl_naf.comparison.sweeping.opening import open_sweep
from fl_naf.comparison.sweeping.scoring import evaluate_sweep
from fl_naf.comparison.training import is_trained
from fl_naf.comparison.watching import Callback, check_watchers, watching
from fl_naf.paths import RunPaths
from fl_naf.report import Rows
from fl_naf.report.sweep import cost, write_sweep_report


def sweep(
    data: Any,
    out: str | PathLike[str],
    setting: str | None = None,
    values: Sequence[Any] = (),
    config: Config = None,
    *,
    protected: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Rows:
    """Train with one setting at several values, write one table and figure, and return the rows.

    The values share the warm start, and every other model that the setting does not touch. Their
    models train side by side, on the hosts that `compare` would use.

    Parameters
    ----------
    data, config, callback, **settings
        As for `compare`.
    out
        The sweep's folder. If it holds one, that is resumed, and grows by any value or repeat that
        it lacks.
    setting, values
        A key of the config, such as ``"dp.clip_norm"``, and what to try.
    protected
        Train on the protected units, so that every DP model spends its ε. By default, public units
        stand in for them, with as much noise on the mean update, and nothing is spent.

    Examples
    --------
    >>> rows = sweep("posts.csv", "runs/clips", "dp.clip_norm", [0.1, 1], methods="dp", epsilon=8)
    >>> [row.name for row in rows]
    ['public', '0.1/dp-eps8', '1/dp-eps8']
    """
    out, given = Path(out), read_settings(config, settings)
    tensorboard = given.pop("tensorboard", False)
    check_hosts(given)
    check_watchers(callback, tensorboard)
    with holding(
        RunPaths(out).sweep, lambda: open_sweep(data, out, setting, values, given, protected)
    ) as opened:
        progress.say(cost(opened))
        trials = list(map(opened.trial, opened.points))
        with watching(out, trials, callback, tensorboard) as watch:
            for folder in dict.fromkeys(trial.path for trial in trials):
                together = [trial for trial in trials if trial.path == folder]
                if not all(map(is_trained, together)):
                    environments = with_environment(opened.environments, opened.config)
                    (opened := replace(opened, environments=environments)).save()
                    train_on_hosts(together, None, watch)
        evaluate_sweep(opened, usable_device(opened.config.device))
        return write_sweep_report(opened)
