"""A round's running sum, to which no unit can add more than the clip norm."""

import math

import numpy as np
from flwr.app import ArrayRecord, Message

from fl_naf import wire
from fl_naf.strategies.aggregators.messages import reply_arrays
from fl_naf.training.preconditioner import Preconditioner
from fl_naf.training.weights import Weights

_HOST_ROUNDING = 1 + 1e-5  # A host adds its updates up in float32.


class ClippedSum:
    """Folds replies into `total`. A reply that cannot be used raises, and changes nothing.

    Attributes
    ----------
    total
        The sum of the clipped updates, in float64.
    centred_count
        The sum of +1/2 for each update within the clip norm, and -1/2 for each beyond it.
    failed, reasons
        How many units added zero, and why the first few did.
    repeated
        How many replies came again, and were dropped.
    """

    def __init__(self, weights: Weights, preconditioner: Preconditioner) -> None:
        self._preconditioner = preconditioner
        # Kept from round to round, since new pages cost more than the sums that fill them.
        self._weights, self.total = weights, np.empty(weights.vector.size)
        self._update: np.ndarray | None = None

    def begin(self, sent: ArrayRecord, clip_norm: float) -> None:
        """Start from zero, for a round in which the nodes get the model `sent`."""
        self._sent, self._clip_norm = sent, clip_norm
        self.total.fill(0)
        self.centred_count = 0.0
        self.failed = self.repeated = 0
        self.reasons: list[str] = []

    def add_failure(self, reason: str, count: int = 1) -> None:
        self.failed += count
        if len(self.reasons) < 3:
            self.reasons.append(reason if len(reason) < 600 else f"{reason[:200]}…{reason[-400:]}")

    def add_model(self, reply: Message) -> None:
        """Add a one-unit node's update: its model minus the one sent, clipped."""
        arrays = self._arrays(reply)
        if self._update is None:
            self._update = np.empty_like(self.total)
        update = self._update
        with np.errstate(over="ignore", invalid="ignore"):
            for key, span in self._weights.spans.items():
                sent = wire.decode(self._sent[key]).reshape(-1)
                np.subtract(arrays[key].reshape(-1), sent, out=update[span], dtype=np.float64)
            self._preconditioner.before_clipping(update)
        norm = wire.joint_norm([update])
        if not math.isfinite(norm):
            raise ValueError("the update holds NaN or infinity")
        update *= wire.clip_factor(norm, self._clip_norm)
        self.total += update
        self.centred_count += 0.5 if norm <= self._clip_norm else -0.5

    def add_host_sum(self, reply: Message, units: list[str]) -> None:
        """Add a host's sum, after checking all that can be checked without its parts."""
        arrays = self._arrays(reply)
        report = reply.content.config_records.get(wire.REPORT)
        if report is None or report.get(wire.UNITS) != units:
            raise ValueError("the reply is not a host's sum over the units that it was sent")
        failed, unclipped = report.get(wire.FAILED), report.get(wire.UNCLIPPED)
        if not (
            isinstance(failed, int)
            and isinstance(unclipped, int)
            and 0 <= unclipped <= len(units) - failed <= len(units)
        ):
            raise ValueError("the host's counts are impossible")
        added = len(units) - failed
        norm = wire.joint_norm(arrays[key] for key in self._weights.spans)
        limit = added * self._clip_norm * _HOST_ROUNDING if added else 0.0
        if not (math.isfinite(norm) and norm <= limit):
            raise ValueError(f"the sum has norm {norm:g}, and clipping allows {limit:g}")
        for key, span in self._weights.spans.items():
            self.total[span] += arrays[key].reshape(-1)
        self.centred_count += unclipped - added / 2
        if failed:
            self.add_failure(str(report.get(wire.REASON, "")), failed)

    def _arrays(self, reply: Message) -> dict[str, np.ndarray]:
        arrays = reply_arrays(reply, list(self._weights.layout))
        self._weights.check(arrays)
        return arrays
