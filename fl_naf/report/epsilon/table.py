"""The rows of `fl-naf table`: planned trainings, stated guarantees, and a finished run's."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from fl_naf.accounting import Guarantee, PrivacyPlan, naf_from_dp, naf_from_zcdp
from fl_naf.errors import InputError
from fl_naf.paths import RunPaths
from fl_naf.progress import task
from fl_naf.report.formats import read_rows
from fl_naf.report.rows import Row, with_break_even, with_guarantee, with_plan
from fl_naf.runs import Run

SETTINGS = ("population", "cohort", "rounds", "delta")
_LABELS = {
    "epsilon": "dp-eps",
    "noise_multiplier": "dp-z",
    "k_max": "dp-kmax",
    "k_kl": "dp-kl",
    "given_epsilon": "given-eps",
    "given_rho": "given-rho",
}


@dataclass(frozen=True)
class FurtherBounds:
    """Which bounds to give beyond the two k."""

    renyi_order: int = 2
    p0: float | Decimal = 1e-9
    threshold: float = 1e-3

    def added(self, row: Row, guarantee: Guarantee) -> Row:
        """`row` with these bounds of `guarantee`."""
        return replace(
            row,
            **asdict(self),
            k_renyi=guarantee.renyi(self.renyi_order),
            event_bound=guarantee.event_bound(self.p0),
            checkpoint_bound=guarantee.checkpoint_bound(self.p0, self.threshold),
        )


@dataclass(frozen=True)
class Accounted:
    """A row, with its guarantee if it is a DP row, and with its plan if that is known."""

    row: Row
    guarantee: Guarantee | None = None
    plan: PrivacyPlan | None = None


def table_rows(
    wanted: Mapping[str, Sequence[float]],
    settings: Mapping[str, Any],
    *,
    run: Path | None,
    group: int,
    further: FurtherBounds | None,
    nats_per_k: float = 1.0,
) -> list[Accounted]:
    """The table's rows.

    Parameters
    ----------
    wanted
        One row for each value under each key of `_LABELS`. A target ε is for one unit, as in
        training; a target k is for the group.
    settings
        Those of `SETTINGS` that were given. The first DP model of `run` supplies the others.
    nats_per_k
        What one of a target k is worth in nats.
    """
    found = [] if run is None else _finished_rows(run, group)
    first = next((each.row for each in found if each.row.population), None)
    settings = {name: getattr(first, name) for name in SETTINGS if first} | dict(settings)
    for kind in wanted:
        needed = {"given_epsilon": (), "given_rho": ("delta",)}.get(kind, SETTINGS)
        if missing := [f"--{name}" for name in needed if name not in settings]:
            hint = " For a model trained elsewhere, use --given-epsilon." * (kind == "epsilon")
            raise InputError(f"--{kind.replace('_', '-')} needs {', '.join(missing)}.{hint}")

    # A training planned for the run's data would use the same public units.
    caveat = next((each.row.caveat for each in found if each.row.status), None)
    requests = [(kind, value) for kind, values in wanted.items() for value in dict.fromkeys(values)]
    with task("Accounting", len(requests)) as progress:
        for kind, value in requests:
            name = f"{_LABELS[kind]}{value!r}".removesuffix(".0")
            name = name.replace("dp-", "planned-") if run else name
            target = value * nats_per_k if kind.startswith("k_") else value
            found.append(_requested_row(name, kind, target, settings, group, caveat))
            progress.advance()
    rows = with_break_even(
        further.added(each.row, each.guarantee) if further and each.guarantee else each.row
        for each in found
    )
    return [replace(each, row=row) for each, row in zip(found, rows, strict=True)]


def _finished_rows(folder: Path, group: int) -> list[Accounted]:
    """The stored table's rows. Their guarantees follow from the plans in `run.json`."""
    paths = RunPaths(folder)
    if not paths.table("json").is_file():
        raise InputError(
            f"--run: {folder} has no table.json. Name a folder that `fl-naf compare --out` "
            "finished."
        )
    run = Run.open(folder) if paths.run.is_file() else None
    plans = {model.name: model.plan for model in run.models} if run else {}
    found = []
    for row in read_rows(paths.table("json")):
        guarantee, plan = None, plans.get(row.name)
        if run and plan:
            guarantee = plan.guarantee(group)
            row = with_plan(row, plan, group=group, seeded=run.seeded)
        elif row.unit_epsilon is not None and row.unit_epsilon < math.inf and row.delta:
            warnings.warn(
                f"{folder} has no run.json with its plans, so any bound that table.json lacks "
                "follows from (ε, δ) alone, and is looser.",
                stacklevel=1,
            )
            guarantee = naf_from_dp(row.unit_epsilon, row.delta, group=group)
            row = row if row.group == group else with_guarantee(row, guarantee)
        found.append(Accounted(row, guarantee, plan))
    return found


def _requested_row(
    name: str, kind: str, value: float, settings: Mapping[str, Any], group: int, caveat: str | None
) -> Accounted:
    if kind.startswith("given_"):
        convert = naf_from_dp if kind == "given_epsilon" else naf_from_zcdp
        guarantee = convert(value, settings.get("delta", 0.0), group=group)
        return Accounted(with_guarantee(Row(name, "dp-elsewhere"), guarantee), guarantee)
    fields: dict[str, Any] = {**settings, kind: value, "clip_norm": 1}
    if kind == "noise_multiplier":
        plan = PrivacyPlan(**fields)
    else:
        plan = PrivacyPlan.calibrate(**fields, group=1 if kind == "epsilon" else group)
    row = with_plan(Row(name, "dp-fedavg", caveat=caveat), plan, group=group)
    return Accounted(row, plan.guarantee(group), plan)
