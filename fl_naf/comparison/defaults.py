"""Default settings for each kind of model, and DP's learning rate.

No default reads a protected unit, not even through a count: a safe model whose rounds followed the
number of units in another shard would depend on that shard. The size of the data is judged by the
number of `public` units, which are an eighth as many as the `train` units.
"""

import math
from typing import Any

from fl_naf.accounting import PrivacyPlan
from fl_naf.errors import InputError
from fl_naf.models.lstm import PRESETS
from fl_naf.runs.settings import DPSettings, Settings

# How far noise alone may carry each weight in a whole run: one deviation, for a hidden size of 192.
_WALK = {"whitened": 0.03, "warm": 0.06, "cold": 0.1}
_DROWNING = 2.5  # Times the default walk.
_LONGEST_STEP = 8.0  # How far a round may move the model if all its clipped updates agree.


def complete(given: dict[str, Any], public_units: int) -> Settings:
    """`given`, with a default for every training setting that it leaves open."""
    lstm = given.get("model", "small") in PRESETS
    warm_start = given.get("warm_start", lstm and public_units >= 20)
    population = 8 * public_units
    rounds = min(max(2 * population // 40, 50), 1500)  # About two passes over the units.
    plain = {"client_lr": 0.5, "clip_norm": 0.3, "optimizer": "momentum", "momentum": 0.9}
    dp = {"cohort": min(max(population // 32, 20), 1000), "rounds": 96, "momentum": 0.7}
    public = {"cohort": 20, "rounds": min(max(public_units // 5, 50), 1000)}
    # Whitening goes by the warm start. From a weak one the model soon moves on, and then diverges.
    turns = math.prod(given.get("public", {}).get(key) or value for key, value in public.items())
    well_started = warm_start and public_units >= 600 and turns >= 3000
    if given.get("dp", {}).get("whiten", well_started and given.get("model", "small") == "small"):
        if not (lstm and warm_start):
            raise InputError("dp.whiten needs one of the LSTMs, and warm_start = true.")
        cohort = min(max(population // 16, 20), 1000)
        dp = {"whiten": True, "cohort": cohort, "rounds": 48, "momentum": 0.5, "batch_size": 32}
    tables: dict[str, dict[str, Any]] = {
        "public": {**plain, **public, "clip_norm": 0.1, "optimizer": "adam"},
        "unprotected": {**plain, "cohort": 40, "rounds": rounds},
        "safe": {**plain, "cohort": 20, "rounds": rounds},
        "dp": {**plain, **dp, "client_lr": 0.3, "clip_norm": 0.15},
    }
    for name, table in tables.items():
        if not lstm:  # A pretrained model needs gentle steps.
            table |= {"client_lr": 0.02, "optimizer": "sgd"}
        table |= given.get(name, {})
        table.setdefault("warmup_rounds", min(table["rounds"] // 10, 10))
        if name != "dp":
            table.setdefault("server_lr", _plain_server_lr(table, lstm))
    return Settings.model_validate({"warm_start": warm_start, **given, **tables})


def _plain_server_lr(table: dict[str, Any], lstm: bool) -> float:
    if table["optimizer"] == "adam":
        return 0.01 if lstm else 1e-4
    if table["optimizer"] == "sgd" or not lstm:
        return 1.0
    # A small cohort's mean is rough, and a short run has no time to settle after long steps.
    return round(min(0.15 * table["cohort"], 5) * min(table["rounds"] / 50, 1), 4)


def noise_walk(plan: PrivacyPlan, training: DPSettings, server_lr: float) -> float:
    """The deviation by which noise alone moves every weight, over the whole run."""
    if training.optimizer == "adam":  # It rescales a noisy coordinate to deviation 1.
        return server_lr * math.sqrt(plan.rounds)
    per_round = plan.update_noise_std(plan.clip_norm) / plan.cohort
    return server_lr * _gain(training) * per_round * math.sqrt(plan.rounds)


def dp_server_lr(plan: PrivacyPlan, settings: Settings) -> float:
    """The largest rate at which the noise does not drown the weights, nor the steps overshoot."""
    if settings.dp.optimizer == "adam":
        ceiling = 0.01
    elif settings.model in PRESETS:
        ceiling = _LONGEST_STEP / (_gain(settings.dp) * plan.clip_norm)
    else:
        ceiling = 1 / _gain(settings.dp)
    quiet = (settings.dp.noise_walk or _tolerable_walk(settings)) / noise_walk(plan, settings.dp, 1)
    return float(f"{min(quiet, ceiling):.3g}")


def drowning_warning(name: str, plan: PrivacyPlan, settings: Settings, rate: float) -> str | None:
    """What to tell a user whose own `server_lr` will let noise drown the model."""
    walk, tolerable = noise_walk(plan, settings.dp, rate), _tolerable_walk(settings)
    if walk <= _DROWNING * tolerable:
        return None
    return (
        f"noise will move every weight of {name} by about {walk:.2g}, where {tolerable:.2g} is "
        "tolerable, so it may diverge. Leave dp.server_lr and dp.noise_walk unset."
    )


def _tolerable_walk(settings: Settings) -> float:
    if settings.model not in PRESETS:
        return 0.002
    start = "whitened" if settings.dp.whiten else "warm" if settings.warm_start else "cold"
    # Errors in a neuron's inputs add up as the root of their number.
    return _WALK[start] * math.sqrt(192 / PRESETS[settings.model].hidden)


def _gain(training: DPSettings) -> float:
    """How many times over momentum applies each update, in the end."""
    return 1 / (1 - training.momentum) if training.optimizer == "momentum" else 1
