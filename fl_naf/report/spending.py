"""What several DP models of the same units spend together."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from fl_naf.accounting import Guarantee, PrivacyPlan, naf_from_event
from fl_naf.report.rows import Row
from fl_naf.report.wording import round_up, scientific


def together(plans: Iterable[PrivacyPlan]) -> Guarantee:
    """The guarantee, for one unit and at the least δ, of releasing a model of each plan."""
    return _together(tuple(Counter(plans).items()))


@lru_cache(maxsize=8)
def _together(counts: tuple[tuple[PrivacyPlan, int], ...]) -> Guarantee:
    from dp_accounting import ComposedDpEvent, SelfComposedDpEvent

    events = [SelfComposedDpEvent(plan.dp_event(), count) for plan, count in counts]
    return naf_from_event(ComposedDpEvent(events), min(plan.delta for plan, _ in counts))


def with_total(rows: Iterable[Row], plans: Sequence[PrivacyPlan]) -> list[Row]:
    """`rows`, whose DP rows say what the models of `plans` spend together, if there are several."""
    if len(plans) < 2:
        return list(rows)
    total = together(plans)
    return [
        replace(row, total_models=len(plans), total_epsilon=total.epsilon, total_delta=total.delta)
        if row.method == "dp-fedavg" and row.simulated_epsilon is None
        else row
        for row in rows
    ]


def total_notes(rows: Sequence[Row]) -> list[str]:
    """That each row's ε is for one model, and what they add up to."""
    row = next((row for row in rows if row.total_models), None)
    if row is None or row.total_epsilon is None:
        return []
    note = (
        f"A DP row's ε and k are for one model. Releasing all {row.total_models:,}, or choosing "
        f"among them, spends up to ε = {round_up(row.total_epsilon, 3)} at "
        f"δ = {scientific(row.total_delta or 0)}, for one unit."
    )
    dp = [row for row in rows if row.total_models]
    if len({row.run for row in dp}) > 1:
        note += " That is for a unit that every run trains on."
    if len({row.run for row in dp if row.status == "proved-if-seed-secret"}) > 1:
        note += " NOTHING HOLDS if two of these runs have one seed, as they may share their noise."
    if len({row.noise == "blt" for row in dp}) > 1:
        note += " Its safe model is BLT's, in which the unit sends zero."
    return [note]
