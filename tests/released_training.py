"""Seeded trainings on toy arrays, and a small summary of a large model's weights."""

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from safetensors.numpy import load_file

from fl_naf.accounting import PrivacyPlan
from fl_naf.clients import make_client_app
from fl_naf.simulation import LocalGrid
from fl_naf.strategies import DPFedAvg, Parallel, Roster, SafeModels, ServerOptimizer, UnitFedAvg

UNITS = 12
PLACES = ("nodes", "hosts")
_MATRIX = {"weight": [[2.0, 0.5, 0.0], [0.0, 1.0, -0.3], [0.2, 0.0, 0.5]]}


def _plan(**adaptive):
    constants = {"population": UNITS, "cohort": 5, "rounds": 5, "delta": 1e-6}
    return PrivacyPlan(**constants, noise_multiplier=0.7, clip_norm=0.4, **adaptive)


STRATEGIES = {
    "plain": lambda **o: UnitFedAvg(4, rounds=5, **o),
    "plain-clipped-adam": lambda **o: UnitFedAvg(
        4, rounds=5, clip_norm=0.4, optimizer=ServerOptimizer("adam", learning_rate=0.05), **o
    ),
    "safe": lambda **o: SafeModels(2, cohort=2, rounds=4, clip_norm=0.4, **o),
    "dp": lambda **o: DPFedAvg(_plan(), **o),
    "dp-momentum-frozen": lambda **o: DPFedAvg(
        _plan(),
        optimizer=ServerOptimizer("momentum", warmup_rounds=2, decay_share=0.5),
        train_config={"lr": 0.2, "local-epochs": 2, "batch-size": 2},
        frozen=["bias"],
        **o,
    ),
    "dp-adaptive": lambda **o: DPFedAvg(_plan(clip_quantile=0.5), **o),
    "dp-preconditioned": lambda **o: DPFedAvg(_plan(), preconditioner=_MATRIX, **o),
    "dp-adaptive-steady-preconditioned": lambda **o: DPFedAvg(
        _plan(clip_quantile=0.6, count_noise=2.0), preconditioner=_MATRIX, steady_steps=True, **o
    ),
    "parallel-twins": lambda **o: Parallel(
        {"a": DPFedAvg(_plan()), "b": DPFedAvg(_plan())}, stateless_clients=True, **o
    ),
}


def seeded_weights(name, place):
    """The flat weights of each model that the strategy `name` trains under seed 7."""
    start = {"weight": np.cos(np.arange(6)).reshape(2, 3), "bias": np.array([0.1, -0.2])}
    arrays = ArrayRecord({key: Array(value.astype(np.float32)) for key, value in start.items()})
    if place == "hosts":
        app, nodes = make_client_app(lambda: torch.nn.Linear(3, 2), _examples), 2
        roster = Roster.pooled([str(unit) for unit in range(UNITS)])
    else:
        app, nodes, roster = _stock_app(), UNITS, Roster.nodes()
    with LocalGrid(app, nodes, workers=0) as grid:
        result = STRATEGIES[name](seed=7, roster=roster).start(grid, arrays)
    return {
        model: np.concatenate([a.numpy().ravel() for a in each.arrays.values()]).tolist()
        for model, each in getattr(result, "results", {"model": result}).items()
    }


def summarise_models(folder):
    """For each array of each model in a run, 24 of its values and 8 projections of them all."""
    summary = {}
    for file in sorted(folder.glob("models/*.safetensors")):
        for key, array in load_file(file).items():
            flat = array.ravel().astype(np.float64)
            # Mostly early values, since the rows of the words in use come first.
            sample = flat[np.geomspace(1, flat.size, 24).astype(int) - 1]
            waves = np.cos(np.outer(np.arange(1, 9), np.arange(flat.size)))
            summary[f"{file.stem}/{key}"] = np.append(sample, waves @ flat / flat.size**0.5)
    return summary


def _examples(unit):
    steps = np.arange(2 + int(unit) % 3)
    inputs = np.sin(np.outer(steps + int(unit), [1.0, 2.0, 3.0])).astype(np.float32)
    return inputs, (steps + int(unit)) % 2


def _stock_app():
    """Each node moves part of the way to a point of its own, some beyond the clip norm."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        index, trained = context.node_config["partition-id"], {}
        for key, array in message.content["arrays"].items():
            values = array.numpy()
            target = np.sin(index + np.arange(values.size)).reshape(values.shape)
            trained[key] = Array((values + index / 30 * (target - values)).astype(np.float32))
        return Message(RecordDict({"arrays": ArrayRecord(trained)}), reply_to=message)

    return app
