"""One model's way through its rounds: sample, sum, add noise, step, commit."""

import hashlib
import logging
import math
import time
from dataclasses import asdict
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Result

from fl_naf import wire
from fl_naf.errors import InputError, describe_differences
from fl_naf.strategies.aggregators.messages import MetricMean
from fl_naf.training import optimizer
from fl_naf.training.checkpoints import Store
from fl_naf.training.clipping import ClippedSum
from fl_naf.training.preconditioner import Preconditioner
from fl_naf.training.randomness import Randomness
from fl_naf.training.spec import ModelSpec
from fl_naf.training.weights import Weights

_log = logging.getLogger("flwr")
_BLOCK = 1 << 16  # Values that stay in the processor's cache from noise to step.
# A model without noise has no ledger, and loses only time if a round is done again.
_SECONDS_BETWEEN_PLAIN_COMMITS = 10.0
_HISTORIES = ("train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp")


class Track:
    """A model in training, resumed from `store` if it is there.

    Attributes
    ----------
    completed, last_round
        Rounds done, and the round to stop after.
    released
        The model after `completed` rounds. A DP model is committed before it appears here.
    history
        Metrics by round, under the names of `Result`'s fields.
    """

    def __init__(
        self, name: str, spec: ModelSpec, initial: ArrayRecord, last_round: int, store: Store
    ) -> None:
        self.name, self.spec, self.last_round, self._store = name, spec, last_round, store
        self._stream = spec.stream()
        self._weights = Weights(initial, spec.frozen)
        self._slots = optimizer.initial_slots(spec.optimizer, self._weights.vector)
        self.preconditioner = Preconditioner(spec.preconditioner, self._weights)
        self.sum = ClippedSum(self._weights, self.preconditioner)
        self.randomness = Randomness.create(spec.seed, self._stream)
        self.clip_norm = spec.clip_norm or math.inf
        self.completed = 0
        self.history: dict[str, dict[int, dict[str, Any]]] = {kind: {} for kind in _HISTORIES}
        self._committed_at = -math.inf
        self._warned = False
        if checkpoint := store.load_checkpoint(name):
            self._restore(*checkpoint)
        self.released = self._weights.record()

    def open_round(self, units: list[str], blocks: np.ndarray) -> list[str]:
        """Begin the next round, and return its cohort."""
        plan, server_round = self.spec.plan, self.completed + 1
        if plan:
            chosen = self.randomness.poisson_cohort(server_round, blocks, plan.sampling_rate)
        else:
            chosen = self.randomness.fixed_cohort(server_round, blocks, int(self.spec.cohort))
        self._sampled = len(chosen)
        self.sum.begin(self.released, self.clip_norm)
        self.client_metrics = MetricMean()
        return [units[index] for index in chosen]

    def config(self, hosted_units: list[str] | None) -> dict[str, Any]:
        """The config of a train message in the open round."""
        config = {**self.spec.train_config, wire.ROUND: self.completed + 1}
        config[wire.STREAM] = self._stream
        if hosted_units is not None:
            config |= {wire.UNITS: hosted_units, wire.CLIP_NORM: float(self.clip_norm)}
        if self._weights.frozen:
            config[wire.FROZEN] = self._weights.frozen
        return config

    def close_round(self) -> None:
        """Turn the round's sum into the next model, commit it, and only then release it."""
        plan, server_round = self.spec.plan, self.completed + 1
        metrics = self.client_metrics.marked()
        if plan:
            noise = self.randomness.noise(server_round)
            growth = self.clip_norm / plan.clip_norm if self.spec.steady_steps else 1
            self._step(plan.cohort * growth, noise, plan.update_noise_std(self.clip_norm))
            metrics["clip-norm"] = self.clip_norm
            if plan.clip_quantile is not None:
                count = self.sum.centred_count + plan.count_noise_std * noise.standard_normal()
                self.clip_norm = plan.next_clip_norm(self.clip_norm, count)
        else:
            self._step(self._sampled, None, 0.0)
        self.completed = server_round
        if metrics:
            self.history["train_metrics_clientapp"][server_round] = metrics
        if plan or time.monotonic() - self._committed_at > _SECONDS_BETWEEN_PLAIN_COMMITS:
            self.commit()
        self.released = self._weights.record()
        self._note_round()

    def commit(self) -> None:
        """Store the model, optimiser, clip norm and ledger in one step."""
        arrays = {"vector": self._weights.vector}
        arrays |= {f"slot/{key}": slot for key, slot in self._slots.items()}
        arrays |= {f"fixed/{key}": array for key, array in self._weights.fixed.items()}
        about = {
            "settings": self._identity(),
            "completed": self.completed,
            "clip_norm": self.spec.clip_norm and self.clip_norm,
            "ledger": self._ledger(),
            "key": self.randomness.key.hex(),
            "seeded": self.randomness.seeded,
            "history": self.history,
        }
        self._store.commit(self.name, arrays, about)
        self._committed_at = time.monotonic()

    def finish(self) -> None:
        """Commit, and store the finished model."""
        del self.sum
        self.commit()
        about = {
            "method": self.spec.method,
            "publishable": self.spec.plan is not None,
            "seeded": self.randomness.seeded,
            "rounds": self.completed,
            "ledger": self._ledger(),
        }
        self._store.save_model(self.name, self._weights.arrays(), about)

    def result(self) -> Result:
        """The model and its metrics, as Flower returns them."""
        histories = {
            kind: {server_round: MetricRecord(metrics) for server_round, metrics in rounds.items()}
            for kind, rounds in self.history.items()
        }
        return Result(arrays=self.released, **histories)

    def _step(self, divisor: float, noise: np.random.Generator | None, deviation: float) -> None:
        vector, horizon = self._weights.vector, self.spec.rounds or self.last_round
        if self.preconditioner and noise is not None:  # It mixes blocks, so needs all their noise.
            self.sum.total += deviation * noise.standard_normal(vector.size)
            self.preconditioner.after_noise(self.sum.total)
            noise = None
        for start in range(0, vector.size, _BLOCK):
            span = slice(start, start + _BLOCK)
            total = self.sum.total[span]
            if noise is not None:
                total += deviation * noise.standard_normal(total.size)
            mean = (total / divisor).astype(vector.dtype)
            slots = {key: slot[span] for key, slot in self._slots.items()}
            optimizer.step(
                self.spec.optimizer, vector[span], slots, mean, self.completed + 1, horizon
            )

    def _note_round(self) -> None:
        failed, reasons, repeated = self.sum.failed, self.sum.reasons, self.sum.repeated
        entry = {"model": self.name, "round": self.completed, "sampled": self._sampled}
        self._store.log({**entry, "failed": failed, "reasons": reasons, "repeated": repeated})
        if failed and not self._warned:
            # Logs are streamed and passed around, and a reason names a member of the cohort.
            secret = "The reason is in private/rounds.jsonl, and in the strategy's private_log."
            why = secret if self.spec.plan else repr(reasons[0])
            _log.warning("%s: an update failed, and added zero. %s", self.name, why)
            self._warned = True

    def _ledger(self) -> dict[str, Any] | None:
        plan = self.spec.plan
        return {"plan": asdict(plan), "releases": self.completed} if plan else None

    def _identity(self) -> dict[str, Any]:
        """What must be the same for a checkpoint to be resumed."""
        layout = [(key, shape, dtype.name) for key, (shape, dtype) in self._weights.layout.items()]
        digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:12]
        identity = {**self.spec.settings(), "the arrays' names, shapes and types": digest}
        if self.preconditioner:
            identity["the preconditioner"] = self.preconditioner.digest()
        return identity

    def _restore(self, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> None:
        differences = describe_differences(about["settings"], self._identity())
        key, seeded = bytes.fromhex(about["key"]), self.randomness.seeded
        if about["seeded"] != seeded or (seeded and key != self.randomness.key):
            differences.append("the seed is not the same")
        if differences:
            raise InputError(
                f"{self._store.folder} holds {self.name} with other settings: "
                f"{'; '.join(differences)}. Resume it as it was, or choose another folder."
            )
        self.randomness = Randomness(key, seeded)
        self._weights.vector[:] = arrays["vector"]
        self._weights.fixed = {key: arrays[f"fixed/{key}"] for key in self._weights.fixed}
        self._slots = {key: arrays[f"slot/{key}"] for key in self._slots}
        self.completed = about["completed"]
        self.clip_norm = about["clip_norm"] or math.inf
        self.history = {
            kind: {int(server_round): metrics for server_round, metrics in rounds.items()}
            for kind, rounds in about["history"].items()
        }
