"""A run's training, cut down to the stand-ins, with as much noise on the mean update."""

import math
from dataclasses import replace

from fl_naf.comparison.public_text import split_public
from fl_naf.data import Corpus
from fl_naf.data.stand_ins import StandIns
from fl_naf.errors import InputError
from fl_naf.runs.folder import TrainedModel
from fl_naf.runs.settings import Settings
from fl_naf.units import shard_of

_FEWEST = {"train": 20, "public": 5, "test": 2}


def scaled(
    corpus: Corpus, settings: Settings, models: tuple[TrainedModel, ...]
) -> tuple[Settings, tuple[TrainedModel, ...]]:
    """The settings and models for stand-ins, each of which takes as many turns as a real unit.

    A DP model keeps its rounds, and its cohort and noise shrink together. The others keep their
    cohorts, and have fewer rounds.
    """
    stand_ins = StandIns(corpus)
    counts = {split: int((stand_ins.sentence_counts(split) > 0).sum()) for split in _FEWEST}
    if any(counts[split] < least for split, least in _FEWEST.items()):
        raise InputError(
            f"Too few public units to stand in for the protected ones: {sum(counts.values()):,} "
            "have text. Give more with --public, or spend privacy with --protected."
        )
    units = len(stand_ins.units("train"))
    filled = {shard_of(u, settings.shards) for u in stand_ins.units("train") if settings.shards}
    if len(filled) < settings.trained_shards:
        raise InputError(f"The {units:,} stand-ins cannot fill {settings.shards:,} shards.")
    share = min(units / len(corpus.units("train")), 1)
    tables = settings.model_dump()
    for name in ("unprotected", "safe"):
        table = tables[name]
        table["cohort"] = min(table["cohort"], units)
        table["rounds"] = max(round(table["rounds"] * share), 1)
        table["warmup_rounds"] = round(table["warmup_rounds"] * share)

    def shrunk(model: TrainedModel) -> TrainedModel:
        if plan := model.plan:
            # Rounded down, as banded noise's classes may be used up to the last unit.
            exact = int(1024 * plan.cohort) * min(units, plan.population) // plan.population / 1024
            cohort = max(round(exact), 1) if plan.kind == "blt" else max(exact, 1 / 1024)
            noise = plan.noise_multiplier * cohort / plan.cohort
            plan = replace(plan, population=units, cohort=cohort, noise_multiplier=noise)
            return replace(model, cohort=math.ceil(cohort), plan=plan)
        if model.method == "public":
            return replace(model, cohort=min(model.cohort, len(split_public(stand_ins)[0])))
        return replace(model, **{key: tables[model.table][key] for key in ("cohort", "rounds")})

    return Settings.model_validate(tables), tuple(map(shrunk, models))
