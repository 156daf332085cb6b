"""The one training loop: keeps a bounded wave of messages in flight for any number of models."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import DEFAULT_TTL, ArrayRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fl_naf import progress, wire
from fl_naf.errors import HostError
from fl_naf.strategies.aggregators import messages
from fl_naf.strategies.roster.directory import Directory, is_local
from fl_naf.training.model import Track

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]

_log = logging.getLogger("flwr")
_WAVE_BYTES = 256 << 20
_HOST_ATTEMPTS = 3


@dataclass(eq=False)
class _Job:
    """One message's worth of a round."""

    track: Track
    units: list[str]
    node: int | None = None
    legacy: bool = False
    attempts: int = 0
    deadline: float = math.inf
    outcome: Message | str | None = None  # The reply, or why there is none.


class Loop:
    """Trains `tracks` side by side. Each goes at its own pace, and folds in the roster's order."""

    def __init__(
        self,
        tracks: list[Track],
        directory: Directory,
        grid: Grid,
        timeout: float,
        evaluate_fns: Mapping[str, EvaluateFn],
        evaluate_config: Mapping[str, Any],
    ) -> None:
        self._tracks, self._directory, self._grid, self._timeout = tracks, directory, grid, timeout
        self._evaluate_fns, self._evaluate_config = evaluate_fns, evaluate_config
        model_bytes = sum(len(array.data) for array in tracks[0].released.values())
        self._wave = min(max(_WAVE_BYTES // model_bytes, 4), 256)
        self._unsent: deque[_Job] = deque()
        self._in_flight: dict[str, _Job] = {}
        self._unfolded: dict[Track, deque[_Job]] = {}
        self._held = 0  # Jobs sent and not yet folded.
        self._logged = time.monotonic()

    def run(self) -> None:
        """Train every model to its last round."""
        total = sum(track.spec.cohort * track.last_round for track in self._tracks)
        done = sum(t.spec.cohort * min(t.completed, t.last_round) for t in self._tracks)
        with progress.task("Training", total, done=done) as self._progress:
            for track in self._tracks:
                self._go_on(track)
            pause = 0.0
            while self._unfolded:
                self._send_wave()
                moved = self._collect()
                for track in list(self._unfolded):
                    moved |= self._fold(track)
                pause = 0.0 if moved or is_local(self._grid) else min(0.25, 0.01 + 1.2 * pause)
                time.sleep(pause)

    def _go_on(self, track: Track) -> None:
        """Evaluate the model just released, then open its next round or finish it."""
        self._evaluate(track)
        if track.completed >= track.last_round:
            self._unfolded.pop(track, None)
            track.finish()
            return
        self._directory.await_anyone()
        cohort = track.open_round(*self._directory.members(track.spec.shard))
        jobs = [_Job(track, units) for units in self._directory.split(cohort)]
        self._unfolded[track] = deque(jobs)
        self._unsent.extend(jobs)

    def _send_wave(self) -> None:
        count = min(len(self._unsent), self._wave - self._held)
        self._held += count
        self._send([self._unsent.popleft() for _ in range(count)])

    def _send(self, jobs: list[_Job]) -> None:
        local, batch = is_local(self._grid), []
        for job in jobs:
            job.node, job.outcome = self._directory.node_for(job.units), None
            job.attempts += 1
            if job.node is None:
                job.outcome = "its node is offline"
                continue
            job.legacy = job.node in self._directory.legacy
            config = job.track.config(job.units if self._directory.hosts else None)
            if job.legacy:
                config.pop(wire.FROZEN, None)  # A NumPyClient takes no lists.
            content = messages.instruction("train", job.track.released, config, legacy=job.legacy)
            if self._directory.hosts and job.track.preconditioner:
                content[wire.PRECONDITIONER] = job.track.preconditioner.record
            # One unit's slowness must not use up another's time. A local grid therefore times a
            # message from when work on it begins; elsewhere, a reply outlives our deadline.
            ttl = self._timeout if local else self._timeout + DEFAULT_TTL
            group = str(job.track.completed + 1)
            batch.append((job, Message(content, job.node, "train", ttl=ttl, group_id=group)))
        if not batch:
            return
        accepted = set(self._grid.push_messages([message for _, message in batch]))
        for job, message in batch:
            if message.metadata.message_id in accepted:
                job.deadline = math.inf if local else time.monotonic() + self._timeout
                self._in_flight[message.metadata.message_id] = job
            else:
                job.outcome = "the grid did not accept its message"

    def _collect(self) -> bool:
        """Match replies to jobs. A second reply to one message is dropped."""
        if not self._in_flight:
            return False
        asked, asked_at = dict(self._in_flight), time.monotonic()
        for reply in self._grid.pull_messages(list(asked)):
            message_id = reply.metadata.reply_to_message_id
            if job := self._in_flight.pop(message_id, None):
                job.outcome = reply
            elif message_id in asked:
                asked[message_id].track.sum.repeated += 1
        for message_id, job in list(self._in_flight.items()):
            if asked_at > job.deadline:
                self._in_flight.pop(message_id).outcome = f"no reply in {self._timeout:g} s"
        return len(self._in_flight) < len(asked)

    def _fold(self, track: Track) -> bool:
        """Fold the replies that are next in order, and close the round after the last."""
        jobs, moved = self._unfolded[track], False
        while jobs and (outcome := jobs[0].outcome) is not None:
            moved = True
            if self._settle(jobs[0], outcome):
                jobs.popleft().outcome = None
                self._held -= 1
        if jobs:
            return moved
        track.close_round()
        self._progress.advance(track.spec.cohort, self._status)
        logs = _log.isEnabledFor(logging.INFO) and not progress.is_shown()
        if logs and time.monotonic() - self._logged > 5:
            _log.info("%s", self._status())
            self._logged = time.monotonic()
        self._go_on(track)
        return True

    def _settle(self, job: _Job, outcome: Message | str) -> bool:
        """Add the job's outcome to its round. Return False if it was sent again instead."""
        track, hosts = job.track, self._directory.hosts
        if isinstance(outcome, str):
            reason = outcome
        elif not hosts and not job.legacy and messages.wants_legacy(outcome):
            self._resend_as_legacy(job)
            return False
        else:
            try:
                if hosts:
                    track.sum.add_host_sum(outcome, job.units)
                else:
                    track.sum.add_model(outcome)
            except MemoryError:
                raise
            except Exception as error:  # Whatever a node sends, it must not end the run.
                reason = str(error)
            else:
                if track.spec.client_metrics and not hosts:
                    track.client_metrics.add(outcome)
                return True
        if not hosts:
            track.sum.add_failure(f"{job.units[0]}: {reason}")
            return True
        # Going on without this sum would let one unit take its neighbours' updates with it.
        if job.attempts >= _HOST_ATTEMPTS:
            raise HostError(
                f"Round {track.completed + 1} of {track.name} was not released: a host failed "
                f"{job.attempts} times ({reason}). Repair it, then run again to resume."
            )
        _log.warning("A host failed. Sending it the same units again.")
        self._directory.refresh()
        self._send([job])
        return False

    def _resend_as_legacy(self, job: _Job) -> None:
        if job.node is not None:
            self._directory.legacy.add(job.node)
        self._send([job])

    def _evaluate(self, track: Track) -> None:
        server_round, history = track.completed, track.history
        on_clients = history["evaluate_metrics_clientapp"]
        if track.spec.fraction_evaluate and server_round and server_round not in on_clients:
            on_clients[server_round] = self._evaluate_on_clients(track)
        evaluate_fn = self._evaluate_fns.get(track.name)
        on_server = history["evaluate_metrics_serverapp"]
        if evaluate_fn and server_round not in on_server:
            # The caller gets a record of its own: Flower's conversions may empty one.
            metrics = evaluate_fn(server_round, ArrayRecord(dict(track.released.items())))
            if metrics is not None:
                on_server[server_round] = dict(metrics)

    def _evaluate_on_clients(self, track: Track) -> dict[str, float]:
        """Flower's federated evaluation, on units drawn apart from the secret cohort."""
        directory, mean = self._directory, messages.MetricMean()
        units, blocks = directory.members(track.spec.shard)
        size = math.ceil(track.spec.fraction_evaluate * len(units))
        chosen = track.randomness.fixed_cohort(track.completed, blocks, size, "evaluation")
        nodes = [node for i in chosen if (node := directory.node_for([units[i]])) is not None]
        config = {**self._evaluate_config, wire.ROUND: track.completed}
        while nodes:
            wave, nodes, sent = nodes[: self._wave], nodes[self._wave :], []
            for node in wave:
                legacy = node in directory.legacy
                content = messages.instruction("evaluate", track.released, config, legacy=legacy)
                sent.append(Message(content, node, "evaluate"))
            for reply in self._grid.send_and_receive(sent, timeout=self._timeout):
                node = reply.metadata.src_node_id
                if node in wave and node not in directory.legacy and messages.wants_legacy(reply):
                    directory.legacy.add(node)
                    nodes.append(node)
                mean.add(reply)
        return mean.marked()

    def _status(self) -> str:
        parts = []
        for track in self._unfolded:
            parts.append(f"{track.name} round {track.completed}/{track.last_round}")
            if plan := track.spec.plan:
                spent = math.ceil(plan.epsilon_after(track.completed) * 100) / 100
                parts[-1] += f" (ε {spent:g} spent)"
        return ", ".join(parts)
