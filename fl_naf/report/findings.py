"""Everything that the report says, worked out from `run.json` and `results.json`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fl_naf.accounting import Guarantee, naf_from_event
from fl_naf.errors import InputError
from fl_naf.files import read_json
from fl_naf.report.rows import Row, with_break_even, with_plan
from fl_naf.runs import Run

RESULTS_FORMAT = 1
_ORDER = (
    "unprotected",
    "public",
    "safe",
    "cp-delta-max",
    "cp-delta-kl",
    "cp-kappa",
    "cp-kappa-smooth",
    "dp-fedavg",
)
_UNRANKED = ("unprotected", "safe")  # They are there for comparison, not as ways to reach a k.
_ITSELF = "itself, as it saw no training unit; public units are not protected"
_FINE_TUNED = "; it saw the pretraining data, so k covers the fine-tuning data only"
_PARTS = {"decoders", "test", "shards", "train_k", "baselines", "generated"}
_UTILITY = ("accuracy", "sampled_accuracy", "loss", "abstain_rate")
_MEASURED_K = ("k_max", "k_max_p99", "k_max_worst", "k_kl")


def read_results(run: Run) -> dict[str, Any]:
    """The run's `results.json`, if it covers the run's models."""
    path = run.paths.results
    remedy = f"`fl-naf report {run.path}` evaluates the run"
    if not path.is_file():
        raise InputError(f"{path} is missing. {remedy}.")
    results = read_json(path, RESULTS_FORMAT)
    trained = ("public", "unprotected", "safe", "dp-fedavg")
    decoders = results.get("decoders", {})
    covered = {name for name, decoder in decoders.items() if decoder["method"] in trained}
    if covered != {model.name for model in run.models} or not results.keys() >= _PARTS:
        raise InputError(f"{path} is not about this run's models. Delete it: {remedy} afresh.")
    return results


@dataclass(frozen=True)
class Choice:
    """A method, and the max-divergence k that it comes to over some length of text."""

    row: Row
    k: float
    loss: float
    sampled_accuracy: float

    @property
    def proved(self) -> bool:
        """Whether `k` is a bound, and not a measured mean times the length."""
        return self.row.scope == "unlimited"


@dataclass(frozen=True)
class Findings:
    """A run's results, and the question put to them: `tokens` generated within `k_max`."""

    run: Run
    results: dict[str, Any]
    tokens: int
    k_max: float

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        """Each row's figures on the test units."""
        return self.results["test"]["scores"]

    @property
    def generated(self) -> dict[str, dict[str, float]]:
        """CP-Δ's mean cost of a token along its own text."""
        return {name: cost for name, cost in self.results["generated"].items() if cost}

    @cached_property
    def rows(self) -> list[Row]:
        """The table."""
        rows = [self._row(name, **decoder) for name, decoder in self.results["decoders"].items()]
        if self.run.config.model.startswith("hf:"):
            rows = [
                replace(row, safe_model=row.safe_model and row.safe_model + _FINE_TUNED)
                for row in rows
            ]
        return with_break_even(sorted(rows, key=lambda row: _ORDER.index(row.method)))

    @property
    def dp_rows(self) -> list[Row]:
        """The rows of the DP models."""
        return [row for row in self.rows if row.method == "dp-fedavg"]

    @cached_property
    def curves(self) -> dict[str, dict[int, dict[str, float]]]:
        """The training curve of each model that has one."""
        return {m.name: curve for m in self.run.models if (curve := self.run.curve(m.name))}

    def ranked(self, tokens: float | None = None) -> list[Choice]:
        """Every method, best first: by loss, then by sampled accuracy.

        Its k is over `tokens`, by default the question's. A token costs its mean along generated
        text where that was measured, else on test prompts.
        """
        found = []
        for row in self.rows:
            if row.method in _UNRANKED or row.loss is None:
                continue
            k = next((k for k in (row.k_max_per_token, row.k_max) if k is not None), math.inf)
            if row.scope != "unlimited" and k > 0:
                k *= self.tokens if tokens is None else tokens
            found.append(Choice(row, k, row.loss, row.sampled_accuracy or 0.0))
        return sorted(found, key=lambda choice: (choice.loss, -choice.sampled_accuracy, choice.k))

    def loss_gap(self, first: str, second: str) -> tuple[float, float] | None:
        """The interval of `first`'s loss minus `second`'s, if there is one."""
        gaps = self.results["test"]["loss_gaps"]
        if gap := gaps.get(first, {}).get(second):
            return gap[0], gap[1]
        if gap := gaps.get(second, {}).get(first):
            return -gap[1], -gap[0]
        return None

    def samples(self) -> dict[str, dict[str, Any]]:
        """The test units and the sample of each shard, by title."""
        shards = {f"Shard {shard}'s units": part for shard, part in self.results["shards"].items()}
        return {"Test units": self.results["test"], **shards}

    def fitted_names(self) -> list[str]:
        """The rows in which training units show most plainly."""
        methods = ("unprotected", "safe", "cp-delta-max", "cp-delta-kl")
        return [row.name for row in self.rows if row.method in methods]

    def for_group(self, group: int) -> dict[str, Guarantee]:
        """Each DP model's guarantee for a work that `group` units hold."""
        return {model.name: model.plan.guarantee(group) for model in self.run.models if model.plan}

    def combined(self) -> Guarantee | None:
        """The guarantee for publishing all the DP models, if there are several."""
        from dp_accounting import ComposedDpEvent

        plans = [model.plan for model in self.run.models if model.plan]
        if len(plans) < 2:
            return None
        together = ComposedDpEvent([plan.dp_event() for plan in plans])
        return naf_from_event(together, min(plan.delta for plan in plans))

    def _row(self, name: str, method: str, kappa: float | None = None) -> Row:
        scores = self.scores[name]
        fields: dict[str, Any] = {key: float(scores[key]) for key in _UTILITY}
        if interval := scores["accuracy_interval"]:
            fields["accuracy_low"], fields["accuracy_high"] = interval
        if plan := next((model.plan for model in self.run.models if model.name == name), None):
            return with_plan(Row(name, method, **fields), plan, seeded=self.run.seeded)
        if method == "public":
            fields |= {"k_max": 0.0, "k_kl": 0.0, "delta": 0.0, "safe_model": _ITSELF}
            fields |= {"scope": "unlimited", "status": "proved"}
        elif "k_max" in scores:
            fields |= {key: float(scores[key]) for key in _MEASURED_K}
            fields |= {"safe_model": f"the furthest of {', '.join(self.run.names('safe'))}"}
            fields |= {"delta": 0.0, "scope": "token", "status": "measured"}
            fields |= {f"train_{key}": float(k) for key, k in self.results["train_k"][name].items()}
            if cost := self.generated.get(name):
                fields |= {"k_max_per_token": cost["k_max"], "k_kl_per_token": cost["k_kl"]}
        return Row(name=name, method=method, kappa=kappa, **fields)
