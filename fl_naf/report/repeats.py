"""Several repeats' results as one: means, with 95% intervals over the repeats."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Results = Mapping[str, Any]
_BY_NAME = ("train_k", "baselines", "generated")
_WITH_INTERVALS = ("loss", "known_loss", "accuracy", "sampled_accuracy", "k_max")


def half_width(values: Sequence[float]) -> float:
    """Half the 95% interval of the mean of `values`, by Student's t."""
    from scipy.special import stdtrit

    count = len(values)
    return float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(count))


def pooled_results(each: Sequence[Results]) -> dict[str, Any]:
    """What one `results.json` would hold of them all. `each_test` has every repeat's own."""
    first = each[0]
    if len(each) == 1:
        return dict(first)
    return {
        **first,
        "test": pooled_sample([one["test"] for one in each]),
        "shards": {s: pooled_sample([one["shards"][s] for one in each]) for s in first["shards"]},
        **{part: _pooled_by_name([one[part] for one in each]) for part in _BY_NAME},
        "each_test": [one["test"] for one in each],
    }


def pooled_sample(each: Sequence[Results]) -> dict[str, Any]:
    """The repeats' scores on one sample of units.

    A difference in loss decides rankings, so its interval is for the choice of test units too.
    """
    if len(each) == 1:
        return dict(each[0])
    pooled = {key: each[0][key] for key in ("units", "tokens", "scored_tokens")}
    pooled["scores"] = _pooled_by_name([one["scores"] for one in each])
    for measure in ("loss", "known_loss"):
        pooled[f"{measure}_gaps"] = {
            first: {second: gap for second in others if (gap := _gap(each, first, second, measure))}
            for first, others in each[0].get(f"{measure}_gaps", {}).items()
        }
    pooled["kappa_reversals"] = [
        {key: float(np.mean([pair[key] for pair in pairs])) for key in pairs[0]}
        for pairs in zip(*(one.get("kappa_reversals", ()) for one in each), strict=True)
    ]
    shares = {name: _share(each, name) for name in pooled["scores"]}
    return pooled | {"gap_share_intervals": {name: ends for name, ends in shares.items() if ends}}


def loss_gap(
    sample: Results, first: str, second: str, measure: str = "loss"
) -> tuple[float, float] | None:
    """The interval of `first`'s loss minus `second`'s, if there is one."""
    gaps = sample.get(f"{measure}_gaps", {})
    if gap := gaps.get(first, {}).get(second):
        return gap[0], gap[1]
    if gap := gaps.get(second, {}).get(first):
        return -gap[1], -gap[0]
    return None


def is_clearly_behind(sample: Results, name: str, best: str) -> bool:
    """Whether `name` has a higher loss than `best`, beyond the interval of the difference."""
    if math.isinf(float(sample["scores"][name]["loss"])):
        return math.isfinite(float(sample["scores"][best]["loss"]))
    return (loss_gap(sample, name, best) or (0,))[0] > 0


def _pooled_by_name(each: Sequence[Results]) -> dict[str, Any]:
    parts = {name: [one[name] for one in each] for name in each[0]}
    return {name: None if None in own else _pooled_scores(own) for name, own in parts.items()}


def _pooled_scores(each: Sequence[Results]) -> dict[str, Any]:
    pooled: dict[str, Any] = {}
    for key in each[0]:
        if key.endswith("_interval") or not all(key in one for one in each):
            continue
        if key.endswith("_histogram"):
            pooled[key] = _pooled_histogram([one[key] for one in each])
            continue
        values = [float(one[key]) for one in each]
        pooled[key] = mean = max(values) if key.endswith("_worst") else float(np.mean(values))
        if key in _WITH_INTERVALS:
            half = half_width(values) if math.isfinite(mean) else None
            pooled[f"{key}_interval"] = None if half is None else [mean - half, mean + half]
    return pooled


def _pooled_histogram(each: Sequence[Results]) -> dict[str, Any]:
    upper = max(one["upper"] for one in each)
    edges, below = np.linspace(0, upper, len(each[0]["counts"]) + 1), np.zeros(1)
    for one in each:
        own = np.linspace(0, one["upper"], len(one["counts"]) + 1)
        below = below + np.interp(edges, own, np.cumsum([0, *one["counts"]]))
    return {"upper": upper, "counts": np.diff(below).tolist()}


def _values(each: Sequence[Results], name: str, measure: str = "loss") -> np.ndarray:
    return np.array([float(one["scores"][name][measure]) for one in each])


def _gap(each: Sequence[Results], first: str, second: str, measure: str) -> list[float] | None:
    """The two sources of doubt are taken to be independent, and add in squares."""
    by_units = [gap for one in each if (gap := loss_gap(one, first, second, measure))]
    if len(by_units) < len(each):
        return None
    gaps = _values(each, first, measure) - _values(each, second, measure)
    half = math.hypot(half_width(gaps.tolist()), float(np.mean(np.diff(by_units))) / 2)
    return [float(gaps.mean() - half), float(gaps.mean() + half)]


def _share(each: Sequence[Results], name: str) -> list[float] | None:
    """The interval of a share of the gap, about that of the mean losses."""
    if not each[0]["scores"].keys() >= {"public", "unprotected"}:
        return None
    public, plain, own = (_values(each, key) for key in ("public", "unprotected", name))
    if not (np.isfinite([public, plain, own]).all() and (public > plain).all()):
        return None
    centre = float((public - own).mean() / (public - plain).mean())
    half = half_width(((public - own) / (public - plain)).tolist())
    return [centre - half, centre + half]
