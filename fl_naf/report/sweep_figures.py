"""A sweep's figures: each measure against the setting."""

from __future__ import annotations

import math
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fl_naf.report.drawing import COLOURS, GREY, MARKERS, MEASURES, Picture, picture, plot_rows
from fl_naf.report.figures import bars_note, caveat_note
from fl_naf.report.wording import printable
from fl_naf.runs.sweep import value_text

if TYPE_CHECKING:
    from fl_naf.report.sweep import SweepFindings


def draw_sweep(findings: SweepFindings) -> dict[str, Picture]:
    """The figures, by file name."""
    return {
        f"{measure.replace('_', '-')}-against-setting": picture(partial(_draw, findings, measure))
        for measure in MEASURES
    }


def _draw(findings: SweepFindings, measure: str, figure: Figure) -> None:
    sweep, axes = findings.sweep, figure.subplots()
    values = [point.value for point in sweep.points]
    numeric = all(type(value) in (int, float) for value in values)
    places = {value_text(v): float(v if numeric else index) for index, v in enumerate(values)}
    for (name, rows), colour, marker in zip(
        findings.series.items(), cycle(COLOURS), cycle(MARKERS)
    ):
        points = [(places[row.name.rpartition("/")[0]], row) for row in rows]
        line = "-" if numeric else "none"
        plot_rows(axes, points, measure, color=colour, marker=marker, ls=line, label=name)
    for row in findings.rows:
        level = getattr(row, measure) * (1 if measure == "loss" else 100)
        if row.value is None and row.method in ("public", "unprotected") and math.isfinite(level):
            dash = "--" if row.method == "public" else "-"
            axes.axhline(level, color=GREY, lw=1, ls=dash, label=findings.series_of(row), zorder=1)
    if numeric and min(values) > 0 and max(values) >= 8 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(list(places.values()), list(map(printable, places)))
    if sum(map(len, places)) > 45:
        axes.tick_params("x", labelrotation=30)
    axes.margins(x=0.12)
    axes.set(xlabel=sweep.setting, ylabel=MEASURES[measure])
    whom = "On stand-ins from the public units"
    if sweep.protected:
        whom = caveat_note(sweep.trial(sweep.points[0])) or ""
    title = f"{bars_note(sweep.config.repeats)}\n{whom}".strip()
    figure.legend(loc="outside lower center", ncols=3, title=title)
