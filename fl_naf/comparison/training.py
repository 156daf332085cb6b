"""Train a run's models on any Grid: the warm start first, then all the others side by side."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fl_naf import progress, wire
from fl_naf.clients import make_client_app
from fl_naf.clients.local import LocalSGD
from fl_naf.comparison import whitening
from fl_naf.comparison.evaluation.results import score
from fl_naf.comparison.evaluation.tokens import by_hash
from fl_naf.comparison.planning import split_public, stored_seed
from fl_naf.data import Corpus
from fl_naf.files import read_arrays, write_arrays, write_json
from fl_naf.runs.folder import FORMAT, Run, TrainedModel
from fl_naf.runs.settings import ModelSettings
from fl_naf.strategies import DPFedAvg, Parallel, Roster, SafeModels, ServerOptimizer, UnitFedAvg
from fl_naf.strategies.base import StrategyOptions, UnitStrategy
from fl_naf.training.store import Store
from fl_naf.training.weights import match_keys
from fl_naf.units import Split

_CURVE_POINTS = 10
_CURVE_TOKENS = 6000
_OVERHEAD_IN_SENTENCES = 4  # What a unit costs besides its text: copying and clipping the model.


def run_client_app(run: Run) -> ClientApp:
    """The ClientApp of a node that can train any unit of the run's corpus."""
    load_unit = partial(run.family.sequences, run.corpus(), limit=run.config.max_sentences)
    return make_client_app(run.family.build, load_unit, device=run.config.device)


def is_trained(run: Run) -> bool:
    """Whether every model is finished."""
    files = [run.paths.model(model.name) for model in run.models]
    return all(file.exists() for file in (*files, run.paths.curves))


def train_models(run: Run, grid: Grid) -> None:
    """Train whatever is not finished, on nodes that run `run_client_app`."""
    corpus, seed = run.corpus(), stored_seed(run)
    warm_units, held_back = split_public(corpus)
    curves = _Curves(run, corpus, held_back)
    arrays = ArrayRecord(run.family.build().state_dict())
    results: dict[str, Result] = {}
    matrices: dict[str, np.ndarray] = {}

    def start(models: list[TrainedModel], **options: Any) -> None:
        strategies = {_table(m) if m.shard else m.name: _strategy(run, m, matrices) for m in models}
        evaluate_fn = {model.name: partial(curves.point, model.rounds) for model in models}
        parallel = Parallel(strategies, seed=seed, **options)
        results.update(parallel.start(grid, arrays, evaluate_fn=evaluate_fn).results)

    if public := [model for model in run.models if model.method == "public"]:
        progress.say(f"Warm start on {len(warm_units):,} public units")
        work = _work(run, corpus, "public")
        roster = Roster.pooled({unit: work[unit] for unit in warm_units})
        start(public, roster=roster, folder=run.paths.warm_start)
        arrays = results["public"].arrays
        about = {"method": "public", "publishable": False, "rounds": public[0].rounds}
        Store(run.path).save_model("public", wire.arrays_of(arrays), about)
        if run.config.dp.whiten and run.config.epsilon:
            matrices |= _preconditioner(run, corpus, warm_units)
    work = _work(run, corpus, "train")
    others = [model for model in run.models if model.method != "public"]
    progress.say(f"Training {', '.join(model.name for model in others)} on {len(work):,} units")
    start(others, roster=Roster.pooled(work), folder=run.path)
    points = {
        name: {r: dict(metrics) for r, metrics in result.evaluate_metrics_serverapp.items()}
        for name, result in results.items()
    }
    write_json(run.paths.curves, {"format": FORMAT, "curves": points})


def _table(model: TrainedModel) -> str:
    return "dp" if model.plan else model.method


def _train_config(run: Run, table: ModelSettings) -> dict[str, Any]:
    return {
        "lr": table.client_lr,
        "batch-size": table.batch_size,
        "local-epochs": table.local_epochs,
        "max-examples": run.config.max_sentences,
    }


def _preconditioner(run: Run, corpus: Corpus, public_units: list[str]) -> dict[str, np.ndarray]:
    """The DP models' preconditioner. It is stored, since another machine would round otherwise."""
    file, table = run.paths.preconditioner, run.config.dp
    if not file.exists():
        progress.say("Whitening DP's updates, by those of public units")
        model, sgd = run.load("public").cpu(), LocalSGD.from_config(_train_config(run, table))
        keys = list(model.state_dict())
        frozen = match_keys(keys, table.frozen)
        trained = [key for key in keys if key not in frozen]
        units = by_hash(public_units)[: whitening.UNITS]
        rows = (run.family.sequences(corpus, unit, sgd.max_examples) for unit in units)
        moments = whitening.second_moments(model, trained, sgd, rows)
        write_arrays(file, whitening.whitening(moments), {"format": FORMAT})
    return read_arrays(file, FORMAT)[0]


def _strategy(run: Run, model: TrainedModel, matrices: Mapping[str, np.ndarray]) -> UnitStrategy:
    table = run.config.tables()[_table(model)]
    options: StrategyOptions = {
        "optimizer": ServerOptimizer(
            table.optimizer,
            learning_rate=model.server_lr,
            momentum=table.momentum,
            warmup_rounds=table.warmup_rounds,
            decay_share=table.decay_share,
        ),
        "train_config": _train_config(run, table),
        "frozen": table.frozen,
    }
    if model.plan:
        return DPFedAvg(model.plan, preconditioner=matrices, steady_steps=True, **options)
    plain: dict[str, Any] = {
        "cohort": model.cohort,
        "rounds": model.rounds,
        "clip_norm": table.clip_norm,
    }
    if model.shard:
        return SafeModels(run.config.shards, **plain, **options)
    return UnitFedAvg(**plain, **options)


def _work(run: Run, corpus: Corpus, split: Split) -> dict[str, float]:
    sentences = np.minimum(corpus.sentence_counts(split), run.config.max_sentences)
    work = (sentences + _OVERHEAD_IN_SENTENCES).tolist()
    return dict(zip(corpus.units(split), work, strict=True))


class _Curves:
    """Loss and accuracy on public units that no model trains on, now and then."""

    def __init__(self, run: Run, corpus: Corpus, units: list[str]) -> None:
        self._family, self._model = run.family, run.family.build().eval()
        rows: list[np.ndarray] = []
        for unit in units:
            rows.extend(run.family.sequences(corpus, unit, 3))
            if sum(map(len, rows)) >= _CURVE_TOKENS:
                break
        self._rows = np.full((len(rows), max(map(len, rows), default=0)), run.family.pad)
        for padded, row in zip(self._rows, rows, strict=True):
            padded[: len(row)] = row

    def point(self, rounds: int, server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        due = server_round % max(rounds // _CURVE_POINTS, 1) == 0 or server_round == rounds
        if not (due and self._rows.size):
            return None
        self._model.load_state_dict({k: torch.tensor(wire.decode(a)) for k, a in arrays.items()})
        metrics = score(self._family, self._model, self._rows)
        return MetricRecord(dict(metrics)) if np.isfinite(list(metrics.values())).all() else None
