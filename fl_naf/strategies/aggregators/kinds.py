"""The two aggregators. They differ in who clips, and in what a failure costs."""

import logging

from flwr.app import Message, RecordDict

from fl_naf import wire
from fl_naf.errors import HostError
from fl_naf.strategies.aggregators import messages
from fl_naf.strategies.aggregators.grid import GridAggregator, Job

_HOST_ATTEMPTS = 3


class NodeAggregator(GridAggregator):
    """Each node is one unit, and returns its model. The server clips. A failure adds zero."""

    def _content(self, job: Job) -> RecordDict:
        job.legacy = job.node in self._directory.legacy
        return messages.instruction("train", job.round.arrays, job.round.config, legacy=job.legacy)

    def _add(self, job: Job, reply: Message) -> None:
        job.round.sum.add_model(messages.reply_arrays(reply, list(job.round.arrays)))
        job.round.sum.empty += messages.is_empty(reply)
        if job.round.model.spec.client_metrics:
            job.round.client_metrics.add(reply)

    def _give_up(self, job: Job, reason: str) -> bool:
        if job.node is not None and not job.legacy and messages.wants_legacy(job.outcome):
            self._directory.legacy.add(job.node)
            return False
        job.round.sum.add_failure(f"{job.units[0]}: {reason}")
        return True


class HostAggregator(GridAggregator):
    """Each node clips the updates of many units, and returns their sum. It may not fail."""

    def _content(self, job: Job) -> RecordDict:
        model = job.round.model
        hosting = {wire.UNITS: job.units, wire.CLIP_NORM: float(model.state.clip_norm)}
        if model.spec.plan is None:
            hosting[wire.SHARE_PASSES] = True
        content = messages.instruction("train", job.round.arrays, job.round.config | hosting)
        if model.preconditioner.matrices:
            content[wire.PRECONDITIONER] = wire.record_of(model.preconditioner.matrices)
        return content

    def _add(self, job: Job, reply: Message) -> None:
        arrays = messages.reply_arrays(reply, list(job.round.arrays))
        report = reply.content.config_records.get(wire.REPORT)
        if report is None or report.get(wire.UNITS) != job.units:
            raise ValueError("the reply is not a host's sum over the units that it was sent")
        failed, unclipped = report.get(wire.FAILED), report.get(wire.UNCLIPPED)
        empty = report.get(wire.EMPTY, 0)
        if not (
            isinstance(failed, int)
            and isinstance(unclipped, int)
            and isinstance(empty, int)
            and 0 <= empty <= unclipped <= len(job.units) - failed <= len(job.units)
        ):
            raise ValueError("the host's counts are impossible")
        job.round.sum.add_clipped(arrays, len(job.units) - failed, unclipped)
        job.round.sum.empty += empty
        if failed:
            job.round.sum.add_failure(str(report.get(wire.REASON, "")), failed)

    def _give_up(self, job: Job, reason: str) -> bool:
        # Going on without this sum would let one unit take its neighbours' updates with it.
        if job.attempts >= _HOST_ATTEMPTS:
            raise HostError(
                f"Round {job.round.number} of {job.round.model.name} was not released: a host "
                f"failed {job.attempts} times ({reason}). Repair it, then run again to resume."
            )
        logging.getLogger("flwr").warning("A host failed. Sending it the same units again.")
        self._directory.refresh()
        return False
