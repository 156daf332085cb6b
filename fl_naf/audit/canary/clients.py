"""The audit's Flower mod: it answers for the canaries, and recomputes what a host should send."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fl_naf import wire
from fl_naf.training.preconditioner import ROWS

Arrays = dict[str, np.ndarray]

RECOMPUTED = "fl-naf-audit"  # A MetricRecord in a host's reply: "error", "updates" and "clipped".
HOST_TOLERANCE = 1e-3  # In clip norms for each root of a host's number of updates.
_OVERSIZE = 100  # A canary's update, in clip norms: a server that did not clip would show.


def multiply(arrays: Arrays, matrices: Mapping[str, np.ndarray]) -> Arrays:
    """Each array u as LuR, if a preconditioner's `matrices` give it an R and a diagonal L."""
    return {
        key: matrices[key + ROWS][:, None] * (a @ matrices[key]) if key in matrices else a
        for key, a in arrays.items()
    }


@dataclass(frozen=True)
class Clients:
    """Units are named by their numbers. Those from `first_canary` on are canaries.

    The arithmetic here repeats the product's on purpose: a shared function would hide its faults.

    Attributes
    ----------
    key
        Fixes the canaries' directions.
    shapes
        Of the model's arrays, all of which are trained.
    matrices, inverses
        The preconditioner, and its inverse.
    """

    key: int
    first_canary: int
    clip_norm: float
    shapes: Mapping[str, tuple[int, ...]]
    matrices: Mapping[str, np.ndarray]
    inverses: Mapping[str, np.ndarray]

    def direction(self, unit: int) -> Arrays:
        """A canary's own unit vector of random signs, in the preconditioned coordinates."""
        generator = np.random.default_rng([self.key, unit])
        step = np.float32(sum(map(math.prod, self.shapes.values())) ** -0.5)
        return {
            key: generator.integers(2, size=shape, dtype=bool) * (2 * step) - step
            for key, shape in self.shapes.items()
        }

    def add_clipped(self, total: Arrays, sent: Arrays, trained: Arrays) -> bool:
        """Precondition and clip an update, and add it to `total`. Return whether it was cut."""
        update = multiply({key: trained[key] - sent[key] for key in sent}, self.matrices)
        norm = _norm(update)
        for key, values in update.items():
            total[key] += values * (self.clip_norm / max(norm, self.clip_norm))
        return norm > self.clip_norm

    def mod(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        """Stand between the server and `make_client_app`."""
        if message.metadata.message_type != "train":
            return call_next(message, context)
        if wire.UNITS in message.content["config"]:
            return self._host(message, context, call_next)
        unit = int(context.node_config["unit"])
        if unit < self.first_canary:
            return call_next(message, context)
        update = multiply(self.direction(unit), self.inverses)
        sent, length = (
            wire.arrays_of(message.content.array_records["arrays"]),
            _OVERSIZE * self.clip_norm,
        )
        model = wire.record_of({key: sent[key] + length * update[key] for key in sent})
        return Message(RecordDict({"arrays": model}), reply_to=message)

    def _host(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        """Have the host sum the real units, check that sum, and add the canaries to it."""
        config, arrays = message.content.config_records["config"], message.content["arrays"]
        units: list[str] = config[wire.UNITS]  # type: ignore[assignment]
        real = [unit for unit in units if int(unit) < self.first_canary]
        message.content["config"] = ConfigRecord({**config, wire.UNITS: real})
        reply = call_next(message, context)
        report = reply.content.config_records[wire.REPORT]
        if report[wire.FAILED]:
            raise RuntimeError(report[wire.REASON])
        report[wire.UNITS] = units

        # An update depends on the unit and the message alone, so a one-unit node gives it again.
        alone = {key: v for key, v in config.items() if key not in (wire.UNITS, wire.CLIP_NORM)}
        message.content = RecordDict({"arrays": arrays, "config": ConfigRecord(alone)})
        sent, clipped = wire.arrays_of(message.content.array_records["arrays"]), 0
        expected = {key: np.zeros_like(array) for key, array in sent.items()}
        for unit in real:
            node = replace(context, node_config={"unit": unit})
            trained = wire.arrays_of(call_next(message, node).content.array_records["arrays"])
            clipped += self.add_clipped(expected, sent, trained)

        total = wire.arrays_of(reply.content.array_records["arrays"])
        error = _norm({key: total[key] - expected[key] for key in expected}) / self.clip_norm
        error /= math.sqrt(max(len(real), 1))
        # A wrong sum is reported and put right, so that the other checks judge the server alone.
        total = {
            key: a.copy() for key, a in (total if error <= HOST_TOLERANCE else expected).items()
        }
        for unit in units:
            if int(unit) >= self.first_canary:
                for key, values in self.direction(int(unit)).items():
                    total[key] += self.clip_norm * values
        reply.content["arrays"] = wire.record_of(total)
        recomputed = {"error": error, "updates": len(real), "clipped": clipped}
        reply.content[RECOMPUTED] = MetricRecord(dict(recomputed))
        return reply


def _norm(arrays: Arrays) -> float:
    return math.sqrt(sum(float(np.square(array).sum()) for array in arrays.values()))
